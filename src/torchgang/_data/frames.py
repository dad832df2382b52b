"""A Spark DataFrame as a source. Its rows reach the nodes through Spark's own tasks."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from torchgang._data import columns, sources

_READABLE = re.compile(
    r"vector|(array<)*(boolean|(tiny|small|big)?int|float|double|decimal\(.*\)|(string|(var)?char).*?|binary)>*"
)


def is_frame(data: object) -> bool:
    return hasattr(type(data), "sparkSession") or hasattr(type(data), "to_spark")


class Frame:
    def __init__(self, data: Any, names: Sequence[str] | None) -> None:
        data = data.to_spark() if hasattr(type(data), "to_spark") else data
        self.key = os.urandom(4).hex()
        self.keeps_partitions = False
        self.names = sources.chosen(data.columns, names)
        places = [data.columns.index(name) for name in self.names]
        for field in (data.schema[place] for place in places):
            if not _READABLE.fullmatch(kind := field.dataType.simpleString()):
                columns.refuse_type(field.name, kind)
        # By position, as a name with a dot in it would be taken for a path.
        self.data = data.toDF(*(f"c{place}" for place in range(len(data.columns)))).select(
            *(f"c{place}" for place in places)
        )

    @functools.cached_property
    def description(self) -> str:
        """Its rows cannot be had without a job, so the folders that it reads stand for them."""
        folders = sorted({os.path.dirname(file) for file in self.data.inputFiles()})
        return f"{self.names} {[kind for _, kind in self.data.dtypes]} {folders[:1]}"
