"""Argparse, with torchgang's errors."""

import argparse
from typing import NoReturn

from torchgang._spec.errors import UsageError


class Parser(argparse.ArgumentParser):
    complaint = "{message}. See `{prog} --help`."

    def error(self, message: str) -> NoReturn:
        raise UsageError(self.complaint.format(message=message, prog=self.prog))
