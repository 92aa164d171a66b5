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
from promptlab.widgets.wording import PLACE, with_controls, with_controls_in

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
        worded = list(map(with_controls_in, blocks))
        self.value = fragment(worded) if blocks else ""

    def link(self, label: str, **attributes: str) -> None:
        """End the paragraph on show with a link."""
        written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
        self.value = self.value.replace("</p>", f" <a {written}>{label}</a></p>")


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

    def follow(self, state: traitlets.HasTraits, trait: str | list[str], refresh: Callable[[], None]) -> None:
        """Refresh now, and whenever the trait changes."""

        def update(_: object = None) -> None:
            with self.reporting():
                refresh()

        state.observe(update, trait)
        update()

    def watch(self, bench: traitlets.HasTraits, refresh: Callable[[], None]) -> None:
        """Mirror an experiment. A message lasts until that changes, or while a box still shows its cause."""

        def forget(_: object) -> None:
            if not self._pending():
                self.message.show()

        bench.observe(forget, "edition")
        self.follow(bench, "readings", refresh)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """An error in a callback would otherwise go to a log that nobody has open."""
        try:
            yield
        except Stopped as stop:
            self.message.show(Text(with_controls(str(stop))))
        except PromptlabError as error:
            self.message.show(Text(str(error), "warning"))
        except Exception as error:
            self.message.show(Text(redact_error(f"{type(error).__name__}: {error}"), "warning"))

    def save_pending(self) -> None:
        """Save what a box shows but could not be saved before, or raise why it still cannot."""
        for field in self._pending():
            field.store()

    def _pending(self) -> "list[Field]":
        on_show = set(_descendants(self))
        return [f for f in self.fields if f.widget in on_show and f.known not in (_UNSET, f.widget.value)]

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
        value, before = self.widget.value, self.known
        try:
            self._save(value)
        except PromptlabError as error:
            if not self.widget.tooltip:
                raise
            raise PromptlabError(f"{self.widget.tooltip}: {PLACE.sub('', str(error))}") from None
        # Saving may have tidied the value, and then the box already shows that.
        self.known = value if self.known == before else self.widget.value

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


class PlanView(View):
    """What a run would take, worked out on a thread. Only the newest request is shown."""

    def __init__(self) -> None:
        super().__init__()
        self._turn = threading.Lock()
        self.thread: threading.Thread | None = None

    def update(self, work: Callable[[], Sequence[Block]]) -> None:
        first = self.thread is None
        self.thread = threading.Thread(target=self._work, args=(work,), daemon=True)
        self.thread.start()
        # The first is waited for, so that a saved notebook shows it.
        if first:
            self.thread.join()

    def _work(self, work: Callable[[], Sequence[Block]]) -> None:
        with self._turn:
            if self.thread is not threading.current_thread():
                return
            try:
                blocks = work()
            except PromptlabError as error:
                blocks = [Text(str(error), "warning")]
            if self.thread is threading.current_thread():
                self.show(*blocks)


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

    def __init__(self, panel: Panel, stem: Path, result: Callable[[], Any]) -> None:
        self._stem = stem
        self._result = result
        self._done = View()
        self.buttons = {
            kind: panel.button(label, functools.partial(self._write, kind), primary=kind == "html")
            for kind, (label, _) in _EXPORTS.items()
        }
        self.controls = row(*self.buttons.values(), self._done, middle=True).add_class("pl-apart")

    def forget(self) -> None:
        """The link holds a copy of the file, which must not outlast the result that it tells of."""
        self._done.show()

    def _write(self, kind: str) -> None:
        result = self._result()
        _, suffix = _EXPORTS[kind]
        path = self._stem.with_name(self._stem.name + suffix)
        self._done.show(Text("Writing…", "quiet"))
        try:
            content = getattr(result, f"to_{kind}")(path).encode()
        finally:
            self._done.show()
        self._done.show(Text(f"Wrote {path.name}, in {path.parent.name or 'this folder'}.", "quiet"))
        # The kernel may be on another machine, so the browser gets a copy too.
        if len(content) <= _LINKED_UP_TO:
            address = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
            self._done.link("Download", download=path.name, href=address)
        # A run on another thread may have ended meanwhile.
        if self._result() is not result:
            self._done.show()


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


def check_box(label: str) -> w.Checkbox:
    return w.Checkbox(description=label, indent=False, layout={"width": "auto"})


def number_in(text: str) -> float | None:
    """What a box says, as a number. None if it is empty."""
    if not (bare := text.strip().lstrip("$").rstrip("% ")):
        return None
    if not bare.replace(".", "", 1).isdecimal():
        raise PromptlabError(f'"{text}" is not a number. Write one such as 20 or 0.5.')
    return int(bare) if bare.isdecimal() else float(bare)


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
