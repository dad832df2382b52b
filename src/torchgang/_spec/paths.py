"""Paths and URLs that the user gives."""

import os
import re

from torchgang._spec.errors import UsageError


def check_path(name: str, path: str) -> str:
    """Refuses Spark's spellings of a path, which Python would take for a folder such as `dbfs:`."""
    found = re.match(r"(?is)(dbfs|file|hdfs|s3a?|gs|abfss?|wasbs?):(/+)(.*)", path)
    if found is None:
        return path
    scheme, is_url, rest = found[1].lower(), len(found[2]) > 1, found[3]
    if scheme == "dbfs" and rest.partition("/")[0] == "Volumes":
        meant = f"/{rest}"
    elif is_url:
        return path
    else:
        meant = {"dbfs": f"/dbfs/{rest}", "file": f"/{rest}"}.get(scheme, f"{scheme}://{rest}")
    raise UsageError(
        f"{name} begins with '{found[1]}:/', which Python takes for a folder of that name. "
        f"Write {without_secrets(meant)!r}."
    )


def location(name: str, value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise UsageError(f"{name} is a {type(value).__name__}, or empty: give a folder or a URL.")
    check_path(name, text)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))


def without_secrets(location: str, text: str | None = None) -> str:
    """The URL, or a text about it, less its password and its query."""
    text = location if text is None else text
    if "://" in location:
        for secret in re.findall(r"://[^/@:]*(:(?!\d+/).+)@", location) + re.findall(r"\?.+", location):
            text = text.replace(secret, "")
    return text
