"""Rewrites the tables that come from the declarations of the options: `make docs`."""

import re
from pathlib import Path

from torchgang._client import keywords
from torchgang._command.run_flags import OPTION_FLAGS


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    options = "".join(f"| `{name}` | {default} | {meaning} |\n" for name, default, meaning in keywords.rows())
    flags = ", ".join(f"`--{flag.name}`" for flag in OPTION_FLAGS)
    generated = {
        "reference.md": (r"(?<=\| Option \| Default \| Meaning \|\n\|---\|---\|---\|\n)(\|.*\n)+", options),
        "cli.md": (r"(?m)(?<=^\| ).*(?= \| As the \[options of `Gang`)", flags),
    }
    found = {}
    for name, (pattern, text) in generated.items():
        path = Path(__file__).with_name(name)
        page = path.read_text()
        start, end = re.search(pattern, page).span()
        found[path] = page[:start] + text + page[end:]
    return found


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)
