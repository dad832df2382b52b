"""Columns that the names of folders give, as `day=3/` does."""

import contextlib
import urllib.parse
from collections.abc import Sequence
from typing import Any

import pyarrow

_NULL = "__HIVE_DEFAULT_PARTITION__"


def parse(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in folders if "=" in name)
    return {key: None if text == _NULL else text for key, text in pairs}


def typed(name: str, texts: Sequence[str | None], schema: Any) -> Any:
    """One key's values, in the type that pandas has noted in a file, or else in one that loses nothing."""
    array = pyarrow.array(texts, pyarrow.string())
    with contextlib.suppress(ValueError, KeyError, TypeError, pyarrow.ArrowException):
        (saved,) = (each for each in schema.pandas_metadata["columns"] if each["name"] == name)
        if saved["pandas_type"] == "unicode" or saved["numpy_type"] in ("str", "string"):
            return array
        if saved["pandas_type"].startswith(("int", "uint", "float", "bool")):
            return array.cast(pyarrow.type_for_alias(saved["pandas_type"]))
    for kind in (pyarrow.int32(), pyarrow.int64(), pyarrow.bool_(), pyarrow.float64()):
        with contextlib.suppress(pyarrow.ArrowException):
            values = array.cast(kind)
            spellings = zip(texts, values.cast(pyarrow.string()).to_pylist(), values.to_pylist(), strict=True)
            # No writer spells the number 7 as "007", nor in two ways.
            is_plain = all(text in (arrows, str(value)) for text, arrows, value in spellings)
            if is_plain and len(values.unique()) == len(array.unique()):
                return values
    return array


def guessed(texts: Sequence[str | None]) -> Any:
    """As Arrow takes them, which is what a description holds."""
    array = pyarrow.array(texts, pyarrow.string())
    with contextlib.suppress(pyarrow.ArrowException):
        return array.cast(pyarrow.int32())
    return array
