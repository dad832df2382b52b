"""`python -m torchgang.compat.launch` replaces `python -m torch.distributed.launch`."""

import os
import sys
from collections.abc import Sequence

from torchgang._command import run
from torchgang._command.exit_codes import with_exit_code
from torchgang._command.flags import SWITCH, Command, Flag
from torchgang._command.run_flags import RUN
from torchgang._spec.errors import UsageError

__all__ = ["main"]

_USE_ENV = Flag("use-env", SWITCH, False, "do not pass --local-rank to the script")
_LAUNCH = Command("python -m torchgang.compat.launch", RUN.about, (*RUN.flags, _USE_ENV))


def main(args: Sequence[str] | None = None) -> None:
    """Returns after success, and otherwise exits with the code that `torchgang run` would."""
    if code := with_exit_code(lambda: _launch(sys.argv[1:] if args is None else args)):
        sys.exit(code)


def _launch(words: Sequence[str]) -> None:
    parsed = _LAUNCH.parse(words, os.environ)
    if not parsed.use_env:
        if parsed.no_python:
            raise UsageError("--no-python needs --use-env: the program must read LOCAL_RANK itself.")
        parsed.args.insert(0, "--local-rank=${local_rank}")
    run.run(parsed, by_hand=True)


if __name__ == "__main__":
    main()
