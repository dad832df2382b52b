"""The files that arrive for a node's workers: the call and its tables."""

import tempfile

from torchgang._os.unnamed_file import UnnamedFile
from torchgang._protocol.messages import TABLES


class Inputs:
    """Stores each stream that comes down."""

    def __init__(self) -> None:
        self.payload = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self.tables = UnnamedFile()

    def write(self, stream: str, data: bytes) -> None:
        """Raises OSError, with a text for the user."""
        if stream == TABLES:
            try:
                self.tables.write(data)
            except OSError as error:
                where = f"{tempfile.gettempdir()} ({error.strerror})"
                raise OSError(
                    f"its shards do not fit into {where}. Set TMPDIR there to a larger disk"
                ) from None
        else:
            self.payload.write(data)
            self.payload.flush()
