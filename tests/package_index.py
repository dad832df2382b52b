"""An index of tiny wheels, which wants a login."""

import base64
import contextlib
import hashlib
import http.server
import io
import os
import tarfile
import threading
import zipfile

TOKEN = "s3cr3t-t0ken"


def wheel(name, version, needs=(), tag="py3-none-any", files=None):
    """Its file name and its bytes. It has a module that knows its version, and a command that prints that."""
    stem, info = f"{name}-{version}", f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}/__init__.py": f"__version__, tag = {version!r}, {tag!r}\ndef main(): print(__version__)\n",
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {line}" for line in needs), ""]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-version = {name}:main\n",
        **(files or {}),
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100755 << 16
            archive.writestr(member, text)
    return f"{stem}-{tag}.whl", buffer.getvalue()


def needing_torch():
    """A source package, whose build needs the node's torch and setuptools."""
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]',
        "own.py": "from importlib.util import find_spec\nfind_spec('torch') or __import__('torch')\n"
        "open('flash.py', 'w').write(f'torch = {find_spec(\"torch\").origin!r}')\n"
        "from setuptools.build_meta import *",
        "setup.py": "import setuptools; setuptools.setup(name='flash', version='1.0', py_modules=['flash'])",
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"flash-1.0/{path}")
            member.size, member.mtime = len(text), 1 << 30
            archive.addfile(member, io.BytesIO(text.encode()))
    return "flash-1.0.tar.gz", buffer.getvalue()


WHEELS = dict(
    [
        needing_torch(),
        wheel("alpha", "1.0", ["torch>=2", "beta", "numpy"]),
        wheel("alpha", "2.0", ["torch>=99"]),
        wheel(
            "beta", "1.0", files={"beta-1.0.data/scripts/beta-tool": "#!python\nimport beta; print('tool')\n"}
        ),
        wheel("gamma", "1.0", ["beta>=2"]),
        wheel("numpy", "9.0"),
        wheel("tqdm", "0.1"),
        wheel("torch", "99.0", ["triton"]),
        wheel("triton", "1.0"),
        wheel("native", "1.0", tag="cp313-cp313-manylinux_2_28_aarch64"),
        wheel("native", "1.0", tag="cp313-cp313-manylinux_2_39_aarch64"),
        wheel("native", "1.0", tag="cp312-cp312-manylinux_2_28_aarch64"),
        wheel("native", "1.0", tag="cp313-cp313-manylinux_2_28_x86_64"),
        wheel(
            "uv", "1.0", tag="py3-none-manylinux_2_17_aarch64", files={"uv-1.0.data/scripts/uv": "for ARM"}
        ),
    ]
)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index, name = self.server, self.path.strip("/").rpartition("/")[2]
        index.asked.append(name)
        index.is_open.wait()
        links = (
            f'<a href="/files/{file}#sha256={hashlib.sha256(data).hexdigest()}">{file}</a>'
            for file, data in WHEELS.items()
            if file.startswith(f"{name}-")
        )
        body = WHEELS.get(name) or "".join(links).encode()
        is_known = (
            self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
        )
        with contextlib.suppress(OSError):
            self.send_response((200 if body else 404) if is_known else 401)
            self.send_header("Content-Type", "application/zip" if name in WHEELS else "text/html")
            self.send_header("Content-Length", str(len(body) * is_known))
            self.end_headers()
            if self.command == "GET" and is_known:
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(monkeypatch, address="127.0.0.1"):
    """It is the only index that uv and pip know. Requests wait while `is_open` is clear."""
    with http.server.ThreadingHTTPServer((address, 0), _Handler) as index:
        index.asked, index.is_open = [], threading.Event()
        index.is_open.set()
        index.url = f"http://me:{TOKEN}@{address}:{index.server_port}/simple"
        for name in [name for name in os.environ if name.upper().startswith(("UV_", "PIP_", "HTTP_PROXY"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        threading.Thread(target=index.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield index
        finally:
            index.is_open.set()
            index.shutdown()


def downloads(index):
    return {name.partition("-")[0] for name in index.asked if name.endswith(".whl")}
