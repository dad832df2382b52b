"""Leaving the CRCs of torch's zip file to the node. In the worker they take four times the copy's time."""

import contextlib
import struct
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torchgang._protocol.messages import BEGIN, END
from torchgang._worker.checkpoints.outlet import Buffered

_HEADER = struct.Struct("<6xH18xHH")  # a record's: its flags, and the lengths of what follows
_ENTRY = struct.Struct("<28xHHH12x")  # the directory's: the lengths of what follows
_HAS_DATA = 8  # strictly: has a descriptor after its data
_CRC_IN_DESCRIPTOR, _CRC_IN_ENTRY = 4, 16


@contextlib.contextmanager
def crcs_left_to_node(file: Any, serialization: Any) -> Iterator[Any]:
    """Gives the file for `torch.save`. A torch before 2.6 has no switch for them."""
    if not isinstance(file, Buffered) or not getattr(serialization, "get_crc32_options", bool)():
        yield file
        return
    try:
        serialization.set_crc32_options(False)
        yield _Marking(file)
    finally:
        serialization.set_crc32_options(True)


class _Marking:
    def __init__(self, file: Buffered) -> None:
        self._file, self._follower = file, _follow(file.mark)
        self.flush = file.flush
        next(self._follower)

    def write(self, data: Any) -> int:
        if len(data):
            with contextlib.suppress(StopIteration):
                self._follower.send(data)
        return self._file.write(data)


def _follow(mark: Callable[[int, int], None]) -> Generator[None, Any, None]:
    """It sees each write before the file does. At any that it does not expect it marks no more."""
    records = 0
    while len(header := (yield)) == _HEADER.size and header[:4] == b"PK\3\4":
        flags, name, extra = _HEADER.unpack(header)
        left = name + extra
        while left > 0:
            left -= len((yield))
        if left:
            return
        size = len((yield)) if flags & _HAS_DATA else 0
        mark(0, BEGIN)
        mark(size, END)
        if size:
            if len(descriptor := (yield)) not in (16, 24) or descriptor[:8] != b"PK\7\10\0\0\0\0":
                return
            mark(_CRC_IN_DESCRIPTOR, records)
        records += 1
    directory, position = header, 0
    for record in range(records):
        if directory[position : position + 4] != b"PK\1\2" or position + _ENTRY.size > len(directory):
            return
        mark(position + _CRC_IN_ENTRY, record)
        position += _ENTRY.size + sum(_ENTRY.unpack_from(directory, position))
