"""A mount that behaves as Databricks documents its Volumes: `python lab_volume.py FOLDER MOUNT_POINT`.

It shows the folder through FUSE. A file is written once, from its start: there is no appending and no
write elsewhere. Like other mounts of object stores, it has no links, modes, dates or `fsync` either.
With a third argument, `allow-delete` or `default`, it behaves as Mountpoint for S3 documents instead.
It speaks the kernel's protocol (linux/fuse.h, version 7.19), so it needs root and no library.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys

_REQUEST, _REPLY = struct.Struct("IIQQ16x"), struct.Struct("IiQ")
_MOST_WRITTEN = 128 << 10
_ATOMIC_O_TRUNC, _BIG_WRITES, _DIRECT_IO, _SETS_SIZE, _SETS_MODE = 1 << 3, 1 << 5, 1, 1 << 3, 1
_UNANSWERED = (2, 36, 42)  # forget, interrupt and batch_forget
_CALLS = {1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir", 12: "rename"}
_CALLS |= {14: "open", 15: "read", 16: "write", 18: "release", 20: "fsync", 25: "nothing", 26: "init"}
_CALLS |= {27: "opendir", 28: "readdir", 29: "nothing", 35: "create"}


def _refuse():
    raise OSError(errno.EOPNOTSUPP, "")


class Volume:
    def __init__(self, folder):
        self._paths = [None, folder]  # by the number of the node
        self._listings = []

    def _child(self, path, name):
        return os.path.join(path, os.fsdecode(name.partition(b"\0")[0]))

    def _attributes(self, path):
        found = os.stat(path)
        sizes, times = (found.st_ino, found.st_size, found.st_blocks), [int(found.st_mtime)] * 3
        return struct.pack("6Q10I", *sizes, *times, 0, 0, 0, found.st_mode | 0o777, 1, 0, 0, 0, 4096, 0)

    def _entry(self, path):
        attributes = self._attributes(path)
        if path not in self._paths:
            self._paths.append(path)
        return struct.pack("Q32x", self._paths.index(path)) + attributes

    def _opened(self, path, flags):
        if flags & os.O_ACCMODE and not flags & os.O_TRUNC and os.path.exists(path) and os.path.getsize(path):
            _refuse()
        fd = os.open(path, flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC))
        return struct.pack("QI4x", fd, _DIRECT_IO if flags & os.O_ACCMODE else 0)

    def init(self, path, data):
        return struct.pack("4I2HI", 7, 19, 0, _ATOMIC_O_TRUNC | _BIG_WRITES, 0, 0, _MOST_WRITTEN)

    def nothing(self, path, data):
        pass

    def lookup(self, path, data):
        return self._entry(self._child(path, data))

    def getattr(self, path, data):
        return bytes(16) + self._attributes(path)

    def setattr(self, path, data):
        changes, size = struct.unpack_from("I12xQ", data)
        if changes & _SETS_MODE or (changes & _SETS_SIZE and size != os.path.getsize(path)):
            _refuse()
        return self.getattr(path, data)

    def mkdir(self, path, data):
        os.mkdir(child := self._child(path, data[8:]))
        return self._entry(child)

    def unlink(self, path, data):
        os.unlink(self._child(path, data))

    def rmdir(self, path, data):
        os.rmdir(self._child(path, data))

    def rename(self, path, data):
        old, new, _ = data[8:].split(b"\0")
        old, new = self._child(path, old), self._child(self._paths[struct.unpack_from("Q", data)[0]], new)
        os.rename(old, new)
        for node, known in enumerate(self._paths):
            if known == new:
                self._paths[node] = f"{new}\N{DAGGER}"  # no file has that name
            elif f"{known}/".startswith(f"{old}/"):
                self._paths[node] = new + known.removeprefix(old)

    def open(self, path, data):
        return self._opened(path, *struct.unpack_from("I", data))

    def create(self, path, data):
        opened = self._opened(child := self._child(path, data[16:]), *struct.unpack_from("I", data))
        return self._entry(child) + opened

    def read(self, path, data):
        fd, offset, size = struct.unpack_from("QQI", data)
        return os.pread(fd, size, offset)

    def write(self, path, data):
        fd, offset = struct.unpack_from("QQ", data)
        if offset != os.fstat(fd).st_size:
            _refuse()
        return struct.pack("I4x", os.pwrite(fd, data[40:], offset))

    def fsync(self, path, data):
        _refuse()

    def release(self, path, data):
        os.close(*struct.unpack_from("Q", data))

    def opendir(self, path, data):
        self._listings.append(os.listdir(os.fsencode(path)))
        return struct.pack("Q8x", len(self._listings) - 1)

    def readdir(self, path, data):
        """One name at a time."""
        listing, offset = struct.unpack_from("QQ", data)
        for name in self._listings[listing][offset : offset + 1]:
            return struct.pack("QQII", 1, offset + 1, len(name), 0) + name + bytes(-len(name) % 8)
        return b""


class Mountpoint(Volume):
    """It neither renames nor overwrites, `fsync` ends a file, and a folder goes with its last file."""

    def __init__(self, folder, deletes):
        super().__init__(folder)
        self._deletes, self._ended = deletes, set()

    def _opened(self, path, flags):
        if flags & os.O_ACCMODE and os.path.exists(path):
            raise OSError(errno.EPERM, "")
        return super()._opened(path, flags)

    def rename(self, path, data):
        raise OSError(errno.ENOSYS, "")

    def unlink(self, path, data):
        if not self._deletes:
            raise OSError(errno.EPERM, "")
        super().unlink(path, data)
        while path != self._paths[1] and not os.listdir(path):
            os.rmdir(path)
            path = os.path.dirname(path)

    def fsync(self, path, data):
        self._ended.add(*struct.unpack_from("Q", data))

    def write(self, path, data):
        if struct.unpack_from("Q", data)[0] in self._ended:
            raise OSError(errno.EIO, "")
        return super().write(path, data)

    def release(self, path, data):
        self._ended.discard(*struct.unpack_from("Q", data))
        super().release(path, data)


def serve(folder, mount_point, flag=None):
    volume = Mountpoint(folder, flag == "allow-delete") if flag else Volume(folder)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    assert ctypes.CDLL(None).mount(b"volume", os.fsencode(mount_point), b"fuse", 0, options) == 0
    print("ready", flush=True)
    while request := os.read(device, 2 * _MOST_WRITTEN):
        _, call, number, node = _REQUEST.unpack_from(request)
        if call in _UNANSWERED:
            continue
        answer, code = b"", errno.ENOSYS
        try:
            if call in _CALLS:
                method = getattr(volume, _CALLS[call])
                answer, code = method(volume._paths[node], request[_REQUEST.size :]) or b"", 0
        except OSError as error:
            code = error.errno
        with contextlib.suppress(FileNotFoundError):  # the caller was interrupted
            os.write(device, _REPLY.pack(_REPLY.size + len(answer), -code, number) + answer)


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    except OSError as error:
        if error.errno != errno.ENODEV:  # it has been unmounted
            raise
