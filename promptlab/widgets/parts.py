"""The pieces that every panel is built from."""

import base64
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import ipywidgets as w
import traitlets

from promptlab.errors import PromptlabError, Stopped
from promptlab.models.loop import Monitor
from promptlab.redaction import redact_error
from promptlab.report.html import fragment
from promptlab.report.page import Block, Text

DOUBLE_CLICK = 0.5
_EXPORTS = {"html": ("Export report", ".html"), "markdown": ("Markdown", ".md"), "csv": ("CSV", ".csv")}
_LINKED_UP_TO = 3_000_000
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
        if self.message not in children:
            children = (*children, self.message)
        self.children = [style, *children]

    def follow(self, state: traitlets.HasTraits, trait: str, refresh: Callable[[], None]) -> None:
        """Refresh now, and whenever the trait changes."""

        def update(_: object = None) -> None:
            with self.reporting():
                refresh()

        state.observe(update, trait)
        update()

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

    def button(self, label: str, action: Callable[[], object], *, primary: bool = False) -> w.Button:
        button = w.Button(
            description=label, button_style="primary" if primary else "", layout={"width": "auto"}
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
        self.widget = widget
        self._save = save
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

    def relist(self, options: Sequence[Any]) -> None:
        """Offer these, and keep the choice if it is among them."""
        self.mirror(self.widget.value if self.widget.value in options else options[0], options)


class Job:
    """Paid work on a thread, with progress and Stop. The click returns at once, so that Stop gets through."""

    def __init__(self, panel: Panel, starters: Sequence[w.Button]) -> None:
        self._panel = panel
        self._monitor: Monitor | None = None
        self.thread: threading.Thread | None = None
        self.stop_button = panel.button("Stop", self.stop)
        self.bar = w.IntProgress(layout={"width": "180px"})
        self.status = View(flex="1 1 240px")
        self.controls = row(*starters, self.stop_button, self.bar, self.status, middle=True)
        self._set(None)
        for button in starters:
            traitlets.dlink((self.stop_button, "disabled"), (button, "disabled"), lambda idle: not idle)

    @property
    def running(self) -> bool:
        return self._monitor is not None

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
        self._monitor = monitor
        self.bar.value = 0
        self.bar.layout.visibility = "visible" if monitor else "hidden"
        self.stop_button.disabled = monitor is None

    def _show(self, monitor: Monitor) -> None:
        self.bar.value = 100 * monitor.done // max(monitor.total, 1)
        progress = f"{monitor.done:,} of {monitor.total:,} cases · {monitor.spend}"
        self.status.show(
            Text("Stopping, and keeping the replies in flight…" if monitor.stops else progress, "quiet")
        )


class Pager:
    """Previous and Next over some number of cases."""

    def __init__(self, panel: Panel, draw: Callable[[], None]) -> None:
        self.position = 0
        self._draw = draw
        self._back = panel.button("Previous", lambda: self._move(-1))
        self._on = panel.button("Next", lambda: self._move(1))
        self._label = View()
        self.controls = row(self._back, self._on, self._label, middle=True)

    def fit(self, total: int, nothing: str) -> None:
        self.position = max(0, min(self.position, total - 1))
        self._back.disabled = self.position == 0
        self._on.disabled = self.position >= total - 1
        self._label.show(Text(f"{self.position + 1:,} of {total:,}" if total else nothing, "quiet"))

    def _move(self, step: int) -> None:
        self.position += step
        self._draw()


class Choices(dict[str, w.Button]):
    """Buttons that label a case. They rest after a click, so that a double click labels only one."""

    def __init__(self, panel: Panel, labels: Mapping[str, str], choose: Callable[[str], None]) -> None:
        self._choose = choose
        for choice, label in labels.items():
            self[choice] = panel.button(
                label, functools.partial(self._click, choice), primary=choice != "tie"
            )

    def _click(self, choice: str) -> None:
        # The browser may have sent the second click before it heard that the button is disabled.
        if self[choice].disabled:
            return
        self._disable(True)
        try:
            self._choose(choice)
        finally:
            self.rest = threading.Timer(DOUBLE_CLICK, self._disable, [False])
            self.rest.start()

    def _disable(self, disabled: bool) -> None:
        for button in self.values():
            button.disabled = disabled


class Exports:
    """Buttons that write a result out, and offer the file for download."""

    def __init__(self, panel: Panel, stem: Path, source: traitlets.HasTraits, trait: str) -> None:
        self._stem = stem
        self._done = View()
        self.buttons = {
            kind: panel.button(
                label, functools.partial(self._write, source, trait, kind), primary=kind == "html"
            )
            for kind, (label, _) in _EXPORTS.items()
        }
        self.controls = row(*self.buttons.values(), self._done, middle=True).add_class("pl-apart")
        # The link holds a copy of the file, which must not outlast the result that it tells of.
        panel.follow(source, trait, self._done.show)

    def _write(self, source: traitlets.HasTraits, trait: str, kind: str) -> None:
        result = getattr(source, trait)
        _, suffix = _EXPORTS[kind]
        path = self._stem.with_name(self._stem.name + suffix)
        content = getattr(result, f"to_{kind}")(path).encode()
        done = fragment([Text(f"Wrote {path.name}, in {path.parent.name or 'this folder'}.", "quiet")])
        # The kernel may be on another machine, so the browser gets a copy too.
        if len(content) <= _LINKED_UP_TO:
            address = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
            done = done.replace(
                "</p>", f' <a download="{escape(path.name)}" href="{address}">Download</a></p>'
            )
        # A run on another thread may have ended meanwhile.
        if getattr(source, trait) is result:
            self._done.value = done


def row(*children: w.Widget, middle: bool = False) -> w.HBox:
    box = w.HBox(children).add_class("pl-row")
    return box.add_class("pl-middle") if middle else box


def captioned(caption: str, widget: w.Widget, flex: str = "1 1 160px") -> w.VBox:
    """``caption`` must be our own words: ipywidgets typesets a label's dollar signs."""
    widget.layout.width = "auto"
    widget.tooltip = caption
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
