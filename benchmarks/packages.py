"""What a kept environment adds to a run, beside a run with no packages: `packages.py`.

Prints a Markdown table. The package is a wheel that is made here, so no index is asked.
"""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from statistics import median

from table import print_table, row

ROUNDS = 15
WHEEL = "tiny-1.0-py3-none-any.whl"


def make_requirements() -> None:
    files = {
        "tiny.py": "",
        "tiny-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        "Requires-Dist: torch\n",
        "tiny-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.0.dist-info/RECORD": "tiny.py,,\n",
    }
    with zipfile.ZipFile(WHEEL, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    Path("requirements.txt").write_text(f"--no-index\n./{WHEEL}\n")


def seconds(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def compare(measure: str, with_packages, without) -> None:
    """In turns, after a first run of each."""
    pairs = [(seconds(with_packages), seconds(without)) for _ in range(ROUNDS + 1)][1:]
    ours, plain = map(median, zip(*pairs, strict=True))
    row(measure, f"{ours:.3f} s ({ours - plain:+.3f})", f"no packages {plain:.3f} s", f"{ours / plain:.2f}")


def environments() -> None:
    import torchgang as tg

    os.environ["TMPDIR"] = os.getcwd()
    make_requirements()
    Path("empty.py").touch()
    ours, plain = tg.Gang(2, packages="requirements.txt"), tg.Gang(2)
    row("The first run, which builds", f"{seconds(lambda: ours.run(int)):.2f} s", "", "")
    compare("A warm call of 2 workers", lambda: ours.run(int), lambda: plain.run(int))

    def command(*flags: str):
        return lambda: subprocess.run(
            [sys.executable, "-m", "torchgang", "run", *flags, "empty.py"], check=True
        )

    compare("An empty script, from the command line", command("--packages", "requirements.txt"), command())


if __name__ == "__main__":
    print_table(environments)
