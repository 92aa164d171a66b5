"""The pieces that every panel is built from."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import ipywidgets as w

from promptlab.errors import PromptlabError, Stopped
from promptlab.models.loop import Monitor
from promptlab.redaction import redact_error
from promptlab.report.html import fragment
from promptlab.report.page import Block, Text

_UNSET = object()


class View(w.HTML):  # type: ignore[misc]
    """Blocks on show. Only ``value`` changes, which is safe from any thread in every front end."""

    def __init__(self, *blocks: Block, **layout: str) -> None:
        super().__init__(layout=layout)
        self.show(*blocks)

    def show(self, *blocks: Block) -> None:
        self.value = fragment(blocks) if blocks else ""


class Panel(w.VBox):  # type: ignore[misc]
    """A box that shows its own errors, and has a static form for a notebook read with no kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.add_class("pl-panel")
        self.message = View()
        self.fields: list[Field] = []

    def lay_out(self, *children: w.Widget) -> None:
        style = w.HTML(f"<style>{_style()}</style>", layout={"display": "none"})
        self.children = [style, *children, *([] if self.message in children else [self.message])]

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """An error in a callback would otherwise go to a log that nobody has open."""
        try:
            yield
        except Stopped as stop:
            self.message.show(Text(str(stop)))
        except PromptlabError as error:
            self.message.show(Text(str(error), "warning"))
        except Exception as error:
            self.message.show(Text(redact_error(f"{type(error).__name__}: {error}"), "warning"))

    def save_pending(self) -> None:
        """Save what a box shows but could not be saved before, or raise why it still cannot."""
        on_show = set(_descendants(self))
        for field in self.fields:
            if field.widget in on_show and field.known not in (_UNSET, field.widget.value):
                field.store()

    def handler(self, action: Callable[[], object]) -> Callable[..., None]:
        def handle(*_: object) -> None:
            self.message.show()
            with self.reporting():
                action()

        return handle

    def button(
        self, label: str, action: Callable[[], object], *, primary: bool = False, **more: Any
    ) -> w.Button:
        button = w.Button(
            description=label, button_style="primary" * primary, layout={"width": "auto"}, **more
        )
        button.on_click(self.handler(action))
        return button

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        static = "".join(view.value for view in _descendants(self) if isinstance(view, View))
        return {
            **super()._repr_mimebundle_(**options),
            "text/html": static,
            "text/plain": type(self).__name__,
        }


class Field:
    """An input that mirrors a setting. Only the user's own changes are saved."""

    def __init__(self, panel: Panel, widget: w.ValueWidget, save: Callable[[Any], object]) -> None:
        self.widget, self._save = widget, save
        self.known: Any = _UNSET
        self._filling = False
        self._changed = panel.handler(self.store)
        panel.fields.append(self)
        widget.observe(self._observe, "value")

    def _observe(self, _: object) -> None:
        if not self._filling and self.widget.value != self.known:
            self._changed()

    def store(self) -> None:
        value = self.widget.value
        self._save(value)
        self.known = value

    def mirror(self, value: Any, options: Sequence[Any] | None = None) -> None:
        """Show the stored value. While that stands, whatever the user is typing is left alone."""
        relisted = options is not None and tuple(options) != tuple(self.widget.options)
        if relisted or value != self.known:
            self._filling = True
            try:
                if relisted:
                    self.widget.options = options
                self.widget.value = self.known = value
            finally:
                self._filling = False


class Job:
    """Paid work on a thread, with progress and Stop. The click returns at once, so that Stop gets through."""

    def __init__(self, panel: Panel, starters: Sequence[w.Button]) -> None:
        self._panel, self._starters = panel, starters
        self._monitor: Monitor | None = None
        self.thread: threading.Thread | None = None
        self.stop_button = panel.button("Stop", self.stop, disabled=True)
        self.bar = w.IntProgress(layout={"visibility": "hidden", "width": "180px"})
        self.status = View(flex="1 1 240px")

    @property
    def running(self) -> bool:
        return self._monitor is not None

    @property
    def controls(self) -> w.HBox:
        return row(*self._starters, self.stop_button, self.bar, self.status, middle=True)

    def start(self, work: Callable[[Monitor], object]) -> None:
        if not self.running:
            self._set(monitor := Monitor(self._show))
            self.status.show(Text("Starting…", "quiet"))
            self.thread = threading.Thread(target=self._run, args=(work, monitor), daemon=True)
            self.thread.start()

    def stop(self) -> None:
        if self._monitor:
            self._monitor.stop()

    def _run(self, work: Callable[[Monitor], object], monitor: Monitor) -> None:
        with self._panel.reporting():
            work(monitor)
        self.status.show()
        self._set(None)

    def _set(self, monitor: Monitor | None) -> None:
        self._monitor, self.bar.value = monitor, 0
        self.bar.layout.visibility = "visible" if monitor else "hidden"
        self.stop_button.disabled = monitor is None
        for button in self._starters:
            button.disabled = monitor is not None

    def _show(self, monitor: Monitor) -> None:
        self.bar.value = 100 * monitor.done // max(monitor.total, 1)
        progress = f"{monitor.done:,} of {monitor.total:,} cases · {monitor.spend}"
        self.status.show(
            Text("Stopping, and keeping the replies in flight…" if monitor.stops else progress, "quiet")
        )


class Pager:
    """Previous and Next over some number of cases."""

    def __init__(self, panel: Panel, draw: Callable[[], None]) -> None:
        self.position, self._draw = 0, draw
        self._back = panel.button("Previous", lambda: self._move(-1))
        self._on = panel.button("Next", lambda: self._move(1))
        self._label = View()
        self.controls = row(self._back, self._on, self._label, middle=True)

    def fit(self, total: int, nothing: str) -> None:
        self.position = max(0, min(self.position, total - 1))
        self._back.disabled, self._on.disabled = self.position == 0, self.position >= total - 1
        self._label.show(Text(f"{self.position + 1:,} of {total:,}" if total else nothing, "quiet"))

    def _move(self, step: int) -> None:
        self.position += step
        self._draw()


def row(*children: w.Widget, middle: bool = False) -> w.HBox:
    box = w.HBox(children).add_class("pl-row")
    return box.add_class("pl-middle") if middle else box


def captioned(caption: str, widget: w.Widget, flex: str = "1 1 160px") -> w.VBox:
    """``caption`` must be our own words: ipywidgets typesets a label's dollar signs."""
    widget.layout.width, widget.tooltip = "auto", caption
    return w.VBox([w.Label(caption).add_class("pl-caption"), widget], layout={"flex": flex, "min_width": "0"})


def text_box(placeholder: str = "", **layout: str) -> w.Text:
    return w.Text(placeholder=placeholder, continuous_update=False, layout=layout)


def visible(widget: w.Widget, shown: object) -> None:
    widget.layout.display = None if shown else "none"


@functools.cache
def _style() -> str:
    return files(__package__).joinpath("panel.css").read_text(encoding="utf-8")


def _descendants(widget: w.Widget) -> Iterator[w.Widget]:
    """Those that are on show."""
    if widget.layout.display != "none":
        yield widget
        for child in () if isinstance(widget, w.Accordion) else getattr(widget, "children", ()):
            yield from _descendants(child)
