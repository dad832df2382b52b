"""`display`, and plots, on a rank. It needs no IPython there."""

import base64
import builtins
import contextlib
import functools
import io
import json
import pprint
import sys
from collections.abc import Callable
from typing import Any

from torchgang._protocol.frames import MAX_MESSAGE
from torchgang._protocol.session import RichOutput
from torchgang._spec.errors import logged
from torchgang._worker.imports import when_imported

_FORMATS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/json": "_repr_json_",
}


class RankDisplay:
    def __init__(self, send: Callable[[RichOutput], object], in_notebook: bool) -> None:
        self._send, self._in_notebook = send, in_notebook
        vars(builtins)["display"] = self.display
        for module in ("IPython.core.display_functions", "IPython.display"):
            when_imported(module, functools.partial(self._replace_display, module))
        if in_notebook:
            when_imported("matplotlib.pyplot", self._draw_off_screen)

    def display(self, *values: Any, raw: bool = False, **_: object) -> None:
        for value in values:
            data = value if raw else self._formats_of(value)
            text = json.dumps(data, default=_as_text)
            too_large = {"text/plain": f"<an output of {len(text):,} bytes, which is too large to show>"}
            self._send(RichOutput(json.loads(text) if len(text) < MAX_MESSAGE // 2 else too_large))

    def show_figures(self, *_: object, **__: object) -> None:
        if self._in_notebook and (pyplot := sys.modules.get("matplotlib.pyplot")):
            try:
                self.display(*map(pyplot.figure, pyplot.get_fignums()))
            finally:
                pyplot.close("all")

    def _formats_of(self, value: Any) -> dict[str, Any]:
        is_container = type(value) in (dict, list, tuple, set)
        data: dict[str, Any] = {
            "text/plain": pprint.pformat(value, width=100, compact=True, sort_dicts=False)
            if is_container
            else repr(value)
        }
        if not self._in_notebook:
            return data
        figure: Any = getattr(sys.modules.get("matplotlib.figure"), "Figure", ())
        if issubclass(type(value), figure):
            value.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
            with contextlib.suppress(KeyError):
                sys.modules["matplotlib.pyplot"].close(value)  # or the cell's end would show it again
            return {**data, "image/png": image.getvalue()}
        for kind, method in {"": "_repr_mimebundle_", **_FORMATS}.items():
            if hasattr(type(value), method) and kind not in data:
                with logged("format a value for display"):
                    found = getattr(value, method)(**({} if kind else {"include": None, "exclude": None}))
                    if found := found[0] if isinstance(found, tuple) else found:
                        data.update({kind: found} if kind else found)
        return data

    def _replace_display(self, module: str) -> None:
        vars(sys.modules[module])["display"] = self.display

    def _draw_off_screen(self) -> None:
        def show(*_: object, **__: object) -> None:
            self.show_figures()

        sys.modules["matplotlib.pyplot"].switch_backend("agg")
        vars(sys.modules["matplotlib.pyplot"])["show"] = show


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else repr(value)
