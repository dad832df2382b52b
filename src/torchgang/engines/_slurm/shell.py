"""The lines of a batch script that run the user's `setup`, and find the interpreter."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Sequence

from torchgang.engines._remote import python_choices

# `module` and `conda activate` are functions of the user's own shell, which a script may not inherit.
# Some sites' profiles leave `module` out when they find themselves in a job.
_MODULE = """\
type module &>/dev/null || . "$MODULESHOME/init/bash" &>/dev/null
type module &>/dev/null || { path=$PATH; SLURM_NODELIST= . /etc/profile &>/dev/null; PATH=$path:$PATH; }"""
# The hook is run at first use, as an earlier line may bring the program.
_CONDA = """\
NAME() {
  local each program
  for each in "$(type -P NAME)" PLACES; do [ -x "$each" ] && program=$each && break; done
  [ "$program" ] || { echo "there is no NAME on PATH. Load it in an earlier line of setup" >&2; return 127; }
  [[ $1 = *activate ]] || { "$program" "$@"; return; }
  unset -f NAME; eval "$("$program" HOOK)" && NAME "$@"
}"""
_INSTALLED = "~/{miniforge3,miniconda3,anaconda3,mambaforge}/bin/NAME /opt/conda/bin/NAME"
_ACTIVATORS = {
    "conda": (f'"$CONDA_EXE" {_INSTALLED}', "shell.bash hook"),
    "mamba": (f'"$MAMBA_EXE" {_INSTALLED}', "shell hook --shell bash"),
    "micromamba": ('"$MAMBA_EXE" ~/.local/bin/NAME', "shell hook --shell bash"),
}


def setup_lines(setup: Sequence[str]) -> list[str]:
    text = "\n".join(setup)
    lines = [_MODULE] if re.search(r"(?<![\w./-])(module|ml)\s", text) else []
    for name, (places, hook) in _ACTIVATORS.items():
        if re.search(rf"(?<![\w./-]){name}\s+(de)?activate", text):
            lines.append(_CONDA.replace("PLACES", places).replace("HOOK", hook).replace("NAME", name))
    with contextlib.suppress(FileNotFoundError):
        lines.append(f"cd {shlex.quote(os.getcwd())} 2>/dev/null")
    return lines + [
        f"eval {shlex.quote(line)} || {{ echo 'line {number} of setup has failed' >&2; exit 1; }}"
        for number, line in enumerate(setup, 1)
    ]


def find_python(python: str | None, has_setup: bool) -> str:
    """Write a line that sets $python."""
    choices = python_choices(python, has_setup)
    found = " || ".join(f"command -v {shlex.quote(os.path.expanduser(choice))}" for choice in choices)
    missing = shlex.quote(f"there is no {choices[-1]}. Name the nodes' interpreter with the `python` option")
    return f"python=$({found}) || {{ echo {missing} >&2; exit 1; }}"


def find_python_outside() -> str:
    """Write a line that sets $python for a head, which needs srun and so cannot be in the image."""
    choices = shlex.join([sys.executable, "python3", *(f"python3.{minor}" for minor in range(14, 9, -1))])
    missing = "a detached job needs Python 3.10 or newer outside the image too. Load one in `setup`"
    return (
        f'for python in {choices} ""; do "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" '
        f'2>/dev/null && break; done; [ "$python" ] || {{ echo {shlex.quote(missing)} >&2; exit 1; }}'
    )
