"""Reading flags as torchrun does, up to the name of a script.

Argparse only writes the help. It would look for abbreviations among the script's own arguments too, and so
refuse `train.py --n 3`.
"""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError

COMPLETIONS = {
    "bash": "complete -o default -W '--{flags}' torchgang",
    "zsh": "#compdef torchgang\nif [[ $PREFIX == -* ]]; then compadd -- --{flags}; else _files; fi",
    "tcsh": "complete torchgang 'C/--/(--{flags})/' 'n/*/f/'",
}
SWITCH = None
Reader = Callable[[str], Any]


def matching(pattern: str, expected: str, convert: Reader = str) -> Reader:
    def read(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"give {expected}")
        return convert(text)

    return read


def one_of(*choices: str) -> Reader:
    return matching("|".join(choices), f"one of {', '.join(choices)}")


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("give a number") from None


whole_number = matching(r"\s*\+?\d+\s*", "a whole number, 0 or more", int)
_switch_variable = matching(r"\s*[-+]?\d+\s*", "1 for on or 0 for off", lambda text: int(text) != 0)


@dataclass(frozen=True)
class Flag:
    name: str
    read: Reader | None
    default: Any
    help: str
    short: str | None = None
    repeats: bool = False
    option: str | None = None  # the job's option that it sets
    of_torchrun: bool = False
    from_env: bool = False  # PET_NAME sets it too

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")


@dataclass(frozen=True)
class Command:
    program: str
    about: str
    flags: Sequence[Flag]
    takes_script: bool = True

    def parse(self, words: Sequence[str], env: Mapping[str, str]) -> argparse.Namespace:
        """Return each flag's value. The command line beats a PET_ variable, which beats the default.

        `given` names the flags that were set, and `options` has the job's options that those set.
        """
        rest = list(words)
        given = self._take_flags(rest)
        for flag in self.flags:
            variable = f"PET_{flag.attribute.upper()}"
            if flag.from_env and variable in env and flag.attribute not in given:
                given[flag.attribute] = _read(variable, flag.read or _switch_variable, env[variable])
        values = {flag.attribute: flag.default for flag in self.flags} | given
        options = {
            flag.option: given[flag.attribute]
            for flag in self.flags
            if flag.option and flag.attribute in given
        }
        parsed = argparse.Namespace(**values, given=set(given), options=options)
        if rest and not self.takes_script:
            raise UsageError(
                f"`{self.program}` takes only options, not {rest[0]!r}. An engine goes after --on."
            )
        if self.takes_script:
            if not rest:
                raise UsageError(f"No script was given. Write `{self.program} [options] SCRIPT [ARGS ...]`.")
            parsed.script, *parsed.args = rest
            if parsed.args[:1] == ["--"]:
                del parsed.args[0]  # as torchrun does
        return parsed

    def _take_flags(self, rest: list[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        while rest and rest[0].startswith("-") and rest[0] != "-":
            word = rest.pop(0)
            if word == "--":
                break
            if word in ("-h", "--h", "--he", "--hel", "--help"):
                self._show_help()
            flag, text = self._find(word)
            if flag.read is SWITCH:
                if text is not None:
                    raise UsageError(f"{word}: --{flag.name} takes no value.")
                values[flag.attribute] = True
                continue
            if text is None and (not rest or self._is_flag(rest[0])):
                raise UsageError(f"--{flag.name} needs a value: {flag.help}.")
            value = _read(f"--{flag.name}", flag.read, rest.pop(0) if text is None else text)
            if flag.name == "print-completion":
                print(COMPLETIONS[value].format(flags=" --".join(each.name for each in self.flags)))
                raise SystemExit(0)
            values[flag.attribute] = [*values.get(flag.attribute, ()), value] if flag.repeats else value
        return values

    def _is_flag(self, word: str) -> bool:
        """As for argparse, a text with a space in it is a value."""
        return " " not in word and (word.startswith("--") or any(word == flag.short for flag in self.flags))

    def _find(self, word: str) -> tuple[Flag, str | None]:
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            name = name.replace("_", "-")
            found = [flag for flag in self.flags if flag.name == name] or [
                flag for flag in self.flags if flag.name.startswith(name)
            ]
            # An abbreviation that torchrun accepts means the same here.
            found = [flag for flag in found if flag.of_torchrun] or found
            value = text if equals else None
        else:
            name, value = word[1:], word[2:].removeprefix("=") or None
            found = [flag for flag in self.flags if flag.short == word[:2]]
        if len(found) > 1:
            raise UsageError(
                f"--{name} could mean {', '.join(f'--{flag.name}' for flag in found)}. Spell it out."
            )
        if not found:
            hint = suggest(f"--{name}", (f"--{flag.name}" for flag in self.flags))
            hint = hint if hint.startswith("Did") else "See --help."
            raise UsageError(
                f"{word.partition('=')[0]} is not an option. {hint} A script's options go after its name."
            )
        return found[0], value

    def _show_help(self) -> NoReturn:
        usage = "%(prog)s [options] SCRIPT [ARGS ...]" if self.takes_script else "%(prog)s [options]"
        parser = argparse.ArgumentParser(self.program, usage, self.about)
        for flag in self.flags:
            names = [*filter(None, [flag.short]), f"--{flag.name}"]
            if flag.read is SWITCH:
                parser.add_argument(*names, action="store_true", help=flag.help)
            else:
                parser.add_argument(*names, metavar="X", help=flag.help)
        parser.print_help()
        raise SystemExit(0)


def _read(source: str, read: Reader, text: str) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise UsageError(f"{source}={text!r}: {error}.") from None
