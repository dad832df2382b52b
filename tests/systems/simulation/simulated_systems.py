"""Takes from this process what a Mac, or Windows, does not have, and tells torchgang that it is there.

Torch and psutil are still Linux's, so they keep their paths. A path that is refused to torchgang is refused
with the error that the other system gives.
"""

import builtins
import errno
import functools
import importlib.machinery
import io
import os
import re
import sys

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_OURS = re.compile(r"/torchgang/(?!.*/(torchgang|site-packages|tests)/)")

# Module by module, as patterns. The static test reads these too.
LINUX_ONLY = {
    "os": r"memfd_create|MFD_\w+|posix_fallocate|posix_fadvise|POSIX_FADV_\w+|sched_[gs]etaffinity|pipe2"
    r"|O_(TMPFILE|PATH|DIRECT|NOATIME|LARGEFILE|RSYNC)|waitid|pidfd_open|P_PIDFD|eventfd\w*|timerfd_\w+"
    r"|copy_file_range|splice|fdatasync|(get|set|list|remove)xattr|[gs]etres[ug]id|getrandom|unshare|setns"
    r"|CLONE_\w+|RWF_\w+",
    "signal": r"SIGRTM(IN|AX)|SIGPWR|SIGCLD|SIGPOLL|SIGSTKFLT|sigwaitinfo|sigtimedwait|pidfd_send_signal",
    "select": r"epoll|EPOLL\w+|POLLRDHUP",
    "fcntl": r"F_[GS]ETPIPE_SZ|F_(ADD|GET)_SEALS|F_SEAL_\w+|F_NOTIFY|F_[GS]ETSIG|FICLONE\w*",
    "resource": r"prlimit|RUSAGE_THREAD|RLIMIT_(MSGQUEUE|NICE|RTPRIO|RTTIME|SIGPENDING)",
    "mmap": r"MAP_(POPULATE|STACK|DENYWRITE)|MADV_(\w*HUGEPAGE|DO\w*FORK|DO\w*DUMP|REMOVE)",
    "socket": r"SO_(PEERCRED|PASSCRED|BINDTODEVICE|PRIORITY|MARK)|SCM_CREDENTIALS|SOCK_(CLOEXEC|NONBLOCK)"
    r"|TCP_(KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK)|MSG_(MORE|CMSG_CLOEXEC|ERRQUEUE)|AF_NETLINK",
    "time": r"CLOCK_(BOOTTIME|TAI)|pthread_getcpuclockid",
}
LINUX_PATHS = re.compile(r"/(proc|sys|dev/shm)(/|$)")

_POSIX_ONLY = {
    "os": r"fork\w*|register_at_fork|get\w?[ug]id|[gs]et(sid|pg\w+)|killpg|pread\w*|pwrite\w*|sysconf\w*"
    r"|uname|f?statvfs|wait[34]?|WNOHANG|openpty|posix_spawn\w*|mkfifo|[fl]?chown|O_(NONBLOCK|NOFOLLOW)",
    "signal": r"SIG(?!INT$|TERM$|ABRT$|FPE$|ILL$|SEGV$|_DFL$|_IGN$)\w+|pthread_\w+|siginterrupt|pause|alarm",
    "select": r"poll|POLL\w+",
    "mmap": r"PROT_\w+|MAP_\w+|MADV_\w+",
    "socket": r"AF_UNIX|MSG_DONTWAIT|send_fds|recv_fds",
}


def become_a_mac():
    import mmap
    import resource

    _tell_torchgang("darwin")
    _remove(LINUX_ONLY)
    sys.addaudithook(_audit)
    for name in ("stat", "statvfs", "readlink"):
        _guard(name)
    _share_offsets()
    _count_bytes(resource)

    class Fixed(mmap.mmap):
        def resize(self, size):
            raise SystemError("mmap: resizing not available--no mremap()")

    mmap.mmap = Fixed
    if "SIMULATED_LIMIT" not in os.environ:  # later processes inherit it, or what it was raised to
        os.environ["SIMULATED_LIMIT"] = "256"
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    _after_import("ssl", _read_keys_by_offset)
    _after_import("multiprocessing.context", _spawn_by_default)


def become_windows():
    """Call it after the imports of torch and the like, and before that of torchgang."""
    _tell_torchgang("win32")
    _remove(LINUX_ONLY)
    _remove(_POSIX_ONLY)
    sys.addaudithook(_audit)
    sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "psutil")))


def _remove(patterns):
    for name, pattern in patterns.items():
        module = importlib.import_module(name)
        for gone in filter(re.compile(pattern).fullmatch, list(vars(module))):
            delattr(module, gone)
            if gone in getattr(module, "__all__", ()):
                module.__all__.remove(gone)
    if selectors := sys.modules.get("selectors"):
        selectors.DefaultSelector = selectors.PollSelector
    if tempfile := sys.modules.get("tempfile"):
        tempfile._O_TMPFILE_WORKS = False


def _around_import(name, run):
    class Finder:
        @staticmethod
        def find_spec(wanted, path=None, target=None):
            if wanted == name and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
                spec.loader.exec_module = functools.partial(run, spec.loader.exec_module)
                return spec
            return None

    sys.meta_path.insert(0, Finder)


def _after_import(name, change):
    _around_import(name, lambda execute, module: (execute(module), change(module)))


def _tell_torchgang(platform):
    def run(execute, module):
        sys.platform = platform
        try:
            execute(module)
        finally:
            sys.platform = "linux"

    _around_import("torchgang._os.system", run)


def _asker():
    """The file of the nearest code that is neither Python's own nor this."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        is_pythons = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
        if file != __file__ and not is_pythons:
            return file
        frame = frame.f_back
    return ""


def _check_path(path):
    if isinstance(path, str | os.PathLike) and LINUX_PATHS.match(path := os.fsdecode(path)):
        asker = _asker()
        # We might hand a descriptor's path to a library.
        if _OURS.search(asker) or (re.match(r"/proc/\w+/fd/\d", path) and "psutil" not in asker):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def _audit(event, args):
    if event in ("open", "os.listdir", "os.scandir", "os.mkdir"):
        _check_path(args[0])
    elif event == "ctypes.dlsym" and args[1] == "prctl" and _OURS.search(_asker()):
        raise AttributeError("prctl: symbol not found")
    elif event == "fcntl.ioctl" and args[1] >> 8 == 0x89 and _OURS.search(_asker()):  # Linux's for interfaces
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
    elif event in ("socket.bind", "socket.connect") and isinstance(args[1], str):
        _check_path(args[1])
        if len(args[1]) > 103 or args[1].startswith("\0"):
            raise OSError("AF_UNIX path too long")


def _guard(name):
    original = getattr(os, name)

    @functools.wraps(original)
    def guarded(path, *args, **kwargs):
        _check_path(path)
        return original(path, *args, **kwargs)

    class Builtin(functools.partial):  # a function would be bound where a class holds it, as in pathlib
        def __get__(self, *_):
            return self

    setattr(os, name, builtin := Builtin(guarded))
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if original in supported:
            supported.add(builtin)


def _share_offsets():
    """To open /dev/fd/N is to duplicate N."""

    def opening(file, *args, **kwargs):
        if isinstance(file, str | os.PathLike) and (found := re.fullmatch(r"/dev/fd/(\d+)", str(file))):
            file = os.dup(int(found[1]))
        return original(file, *args, **kwargs)

    original = io.open
    builtins.open = io.open = functools.wraps(original)(opening)
    opening.__module__ = "io"


def _read_keys_by_offset(ssl):
    """OpenSSL opens the certificate's file and then the key's, which `_share_offsets` would not reach."""

    def load_cert_chain(self, certfile, keyfile=None, password=None):
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            for name, path in (("certificate", certfile), ("key", keyfile or certfile)):
                with open(path, "rb") as source, open(f"{folder}/{name}", "wb") as copy:
                    copy.write(source.read())
            original(self, f"{folder}/certificate", f"{folder}/key", password)

    original, ssl.SSLContext.load_cert_chain = ssl.SSLContext.load_cert_chain, load_cert_chain


def _spawn_by_default(context):
    context._default_context._default_context = context._concrete_contexts["spawn"]


def _count_bytes(resource):
    wait4, getrusage = os.wait4, resource.getrusage

    def in_bytes(usage):
        return type(usage)((*usage[:2], usage.ru_maxrss << 10, *usage[3:]))

    os.wait4 = lambda *args: (*(waited := wait4(*args))[:2], in_bytes(waited[2]))
    resource.getrusage = lambda who: in_bytes(getrusage(who))
