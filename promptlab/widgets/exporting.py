"""Buttons that write a result out, and offer the file for download."""

import base64
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from promptlab.report.page import Text
from promptlab.widgets.parts import Panel, View, row

_KINDS = {"html": ("Export report", ".html"), "markdown": ("Markdown", ".md"), "csv": ("CSV", ".csv")}
_LINKED_UP_TO = 3_000_000


class Exports:
    def __init__(self, panel: Panel, stem: Path, result: Callable[[], Any]) -> None:
        self._stem, self._result, self._done = stem, result, View()
        self.buttons = {
            kind: panel.button(label, partial(self._write, kind), primary=kind == "html")
            for kind, (label, _) in _KINDS.items()
        }
        self.controls = row(*self.buttons.values(), self._done, middle=True).add_class("pl-apart")

    def _write(self, kind: str) -> None:
        path = self._stem.with_name(self._stem.name + _KINDS[kind][1])
        content = getattr(self._result(), f"to_{kind}")(path).encode()
        self._done.show(Text(f"Wrote {path.name}, in {path.parent.name or 'this folder'}.", "quiet"))
        # The kernel may be on another machine, so the browser gets a copy too.
        if len(content) <= _LINKED_UP_TO:
            address = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
            link = f' <a download="{escape(path.name)}" href="{address}">Download</a></p>'
            self._done.value = self._done.value.replace("</p>", link)
