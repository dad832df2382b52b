"""Files with no name, which leave nothing on disk however the caller ends."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO

from torchgang._spec.errors import UsageError


@contextlib.contextmanager
def written(what: str) -> Iterator[IO[bytes]]:
    """A new file to write in the block. It stays open, unless that fails."""
    with contextlib.ExitStack() as failed:
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the job's inputs)
            failed.callback(file.raw.close)  # the file itself would try to flush again
            yield file
            file.flush()
        except OSError as error:
            raise UsageError(
                f"{what} cannot be written to the temporary folder ({error.strerror}). "
                "Free some space, or set TMPDIR."
            ) from None
        failed.pop_all()
