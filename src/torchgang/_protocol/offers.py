"""What both ends of an exchange of files need: its frames, and digests."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torchgang._protocol.frames import MAX_BODY, Frame
from torchgang._protocol.messages import FILE, FileMessage, FileState, Offer, Output, Sent
from torchgang._spec.patterns import checkpoint_folder

# Less than congests a link, so that the news of a failure never waits for files.
FILE_WINDOW = 3 * MAX_BODY
_IN_ONE_FRAME = 500

Mark = tuple[int, int]


def mark(found: os.stat_result) -> Mark:
    """What shows that a file has changed."""
    return found.st_size, found.st_mtime_ns


def weight(size: int) -> int:
    """What a file counts against the limit of what is shared. Many small ones take as long as a large one."""
    return max(size, 128 << 10)


def digests(path: str | os.PathLike[str], *lengths: int) -> list[str]:
    """The digest of the file's beginning, at each of the rising `lengths`. "" where it is shorter."""
    found, running, position = [], hashlib.sha256(), 0
    with open(path, "rb", buffering=0) as file:
        for length in lengths:
            while data := file.read(min(MAX_BODY, length - position)):
                running.update(data)
                position += len(data)
            found.append(running.hexdigest() if position == length else "")
    return found


def offer_frames(offer: Offer) -> Iterator[Frame]:
    for start in range(0, len(offer.files) or 1, _IN_ONE_FRAME):
        end = start + _IN_ONE_FRAME
        yield replace(offer, files=offer.files[start:end], more=end < len(offer.files)), b""


def file_frames(about: FileMessage, index: int, path: str, offset: int, size: int) -> Iterator[Frame]:
    """It raises `OSError` if the file is no longer that long."""
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while offset < size:
            if not (data := file.read(min(MAX_BODY, size - offset))):
                raise OSError(f"{path} has shrunk")
            yield Output(about.job, about.attempt, about.node, about.round, index, offset), data
            offset += len(data)


def content_frames(offer: Offer, paths: Sequence[str], offsets: Sequence[int]) -> Iterator[Frame]:
    """Answer a `Wanted`. A file that cannot be read is withdrawn."""
    withdrawn = []
    for index, offset in enumerate(offsets):
        if offset >= 0:
            try:
                yield from file_frames(offer, index, paths[index], offset, offer.files[index].size)
            except OSError:
                withdrawn.append(index)
    yield Sent(offer.job, offer.attempt, offer.node, offer.round, withdrawn), b""


def is_plain(file: FileState) -> bool:
    """Whether the name is relative, and leads upwards only at its start."""
    name = file.name
    is_normal = os.path.normpath(name) == name and os.path.basename(name) not in (".", "..")
    return is_normal and "\0" not in name and not os.path.isabs(name)


def date_checkpoints(files: Iterable[tuple[FileState, str]]) -> None:
    """Give numbered folders the date of their newest file, as scripts choose and rotate them by it."""
    dates: dict[str, int] = {}
    for file, path in files:
        if file.kind == FILE and (found := checkpoint_folder(file.name)):
            folder = path.removesuffix(file.name[len(found[0]) :])
            dates[folder] = max(file.mtime_ns, dates.get(folder, 0))
    for folder, date in dates.items():
        with contextlib.suppress(OSError):
            os.utime(folder, ns=(date, date))


def some(names: Sequence[str], count: int | None = None) -> str:
    count = len(names) if count is None else count
    return ", ".join(names[:3]) + (f" and {count - 3} more files" if count > 3 else "")
