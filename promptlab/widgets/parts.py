"""The pieces that every panel is built from."""

import base64
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import ipywidgets as w
import traitlets

from promptlab.errors import PromptlabError, Stopped
from promptlab.redaction import redact_error
from promptlab.report.html import fragment
from promptlab.report.page import Block, Text
from promptlab.widgets.wording import PLACE, with_controls, with_controls_in

DOUBLE_CLICK = 0.5
_STYLE = files(__package__).joinpath("panel.css").read_text(encoding="utf-8")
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

    def lay_out(self, *children: w.Widget) -> None:
        style = w.HTML(f"<style>{_STYLE}</style>", layout={"display": "none"})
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
            self.message.show(Text(with_controls(str(stop))))
        except PromptlabError as error:
            self.message.show(Text(str(error), "warning"))
        except Exception as error:
            self.message.show(Text(redact_error(f"{type(error).__name__}: {error}"), "warning"))

    def attempt_to(self, action: Callable[[], object]) -> None:
        """Do what the user asked for. Any message about it replaces the last one."""
        self.message.show()
        with self.reporting():
            action()

    def button(self, label: str, action: Callable[[], object], *, primary: bool = False) -> w.Button:
        button = w.Button(description=label, button_style="primary" if primary else "")
        button.on_click(lambda _: self.attempt_to(action))
        return button

    def unsaved(self) -> list[Field]:
        """Its own fields that show a value which could not be saved."""
        fields = [widget for widget in _on_show(self) if isinstance(widget, Field) and widget.panel is self]
        return [field for field in fields if field.known not in (_UNSET, field.value)]

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        static = "".join(view.value for view in _on_show(self) if isinstance(view, View))
        plain = type(self).__name__
        return {**super()._repr_mimebundle_(**options), "text/html": static, "text/plain": plain}


class Field(w.VBox):  # type: ignore[misc]
    """An input under its caption. ``save`` is given the user's own changes, and none that ``mirror`` makes.

    The caption must be our own words: ipywidgets typesets a label's dollar signs.
    """

    def __init__(
        self,
        panel: Panel,
        caption: str,
        widget: w.ValueWidget,
        save: Callable[[Any], object] | None = None,
        width: int = 240,
        *,
        grow: bool = False,
    ) -> None:
        super().__init__([w.Label(caption), widget] if caption else [widget])
        self.add_class("pl-field")
        self.layout.flex = "1 1 auto" if grow else "0 1 auto"
        self.layout.width = "auto" if isinstance(widget, w.Checkbox) else f"{width}px"
        self.widget = widget
        self.known: Any = _UNSET
        self.panel = panel
        self._save = save
        self._filling = False
        widget.tooltip = widget.tooltip or caption
        if save:
            widget.observe(self._changed, "value")

    @property
    def value(self) -> Any:
        return self.widget.value

    def _changed(self, _: object) -> None:
        if not self._filling and self.value != self.known:
            self.panel.attempt_to(self.store)

    def store(self) -> None:
        assert self._save
        value, before = self.value, self.known
        try:
            self._save(value)
        except PromptlabError as error:
            if not self.widget.tooltip:
                raise
            raise PromptlabError(f"{self.widget.tooltip}: {PLACE.sub('', str(error))}") from None
        # Saving may have tidied the value, and then the box already shows that.
        self.known = value if self.known == before else self.value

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
        self.mirror(self.value if self.value in options else options[0], options)


class Pager:
    """Items one at a time: the card that ``draw`` gives, Previous and Next, and any choices about it."""

    def __init__(self, panel: Panel, draw: Callable[[Any], Sequence[Block]], nothing: str) -> None:
        self.items: Sequence[Any] = []
        self.position = 0
        self.card, self._label = View(), View()
        self.choices: dict[str, w.Button] = {}
        self._panel = panel
        self._draw = draw
        self._nothing = nothing
        self._back = panel.button("Previous", lambda: self.show(self.items, self.position - 1))
        self._on = panel.button("Next", lambda: self.show(self.items, self.position + 1))
        self.controls = row(self._back, self._on, self._label, middle=True)

    def offer(self, labels: Mapping[str, str], choose: Callable[[Any, str], None]) -> list[w.Button]:
        """Buttons that call ``choose`` with the item on show and their choice."""
        for choice, label in labels.items():
            click = partial(self._click, choose, choice)
            self.choices[choice] = self._panel.button(label, click, primary=choice != "tie")
        return list(self.choices.values())

    def show(self, items: Sequence[Any], position: int = 0) -> None:
        self.items = items
        self.position = max(0, min(position, len(items) - 1))
        self._back.disabled = self.position == 0
        self._on.disabled = self.position >= len(items) - 1
        self._label.show(
            Text(f"{self.position + 1:,} of {len(items):,}" if items else self._nothing, "quiet")
        )
        card: Sequence[Block] = []
        try:
            if items:
                card = self._draw(items[self.position])
        finally:
            # If this item cannot be shown, the last one must not stay under live buttons.
            self.card.show(*card)
            for button in self.choices.values():
                visible(button, card)

    def _click(self, choose: Callable[[Any, str], None], choice: str) -> None:
        """The buttons rest after a click, so that a double click decides only one item."""
        # The browser may have sent the second click before it heard that the button is disabled.
        if self.choices[choice].disabled or not self.card.value:
            return
        self._disable(True)
        try:
            choose(self.items[self.position], choice)
        finally:
            self.rest = threading.Timer(DOUBLE_CLICK, self._disable, [False])
            self.rest.start()

    def _disable(self, disabled: bool) -> None:
        for button in self.choices.values():
            button.disabled = disabled


class Exports:
    """Buttons that write a result to files that start with ``stem``, and offer the file for download."""

    def __init__(self, panel: Panel, stem: Path) -> None:
        self._stem = stem
        self._result: object = None
        self._done = View()
        self.buttons = {
            kind: panel.button(label, partial(self._write, kind), primary=kind == "html")
            for kind, (label, _) in _EXPORTS.items()
        }
        self.controls = row(*self.buttons.values(), self._done, middle=True).add_class("pl-apart")

    def offer(self, result: object) -> None:
        """The link holds a copy of the file, which must not outlast the result that it tells of."""
        if result is not self._result:
            self._result = result
            self._done.show()
        visible(self.controls, result)

    def _write(self, kind: str) -> None:
        result = self._result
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
        if self._result is not result:
            self._done.show()


def row(*children: w.Widget, middle: bool = False) -> w.HBox:
    box = w.HBox(children).add_class("pl-row")
    return box.add_class("pl-middle") if middle else box


def text_box(placeholder: str = "", tooltip: str = "") -> w.Text:
    return w.Text(placeholder=placeholder, tooltip=tooltip, continuous_update=False)


def check_box(label: str) -> w.Checkbox:
    return w.Checkbox(description=label, indent=False)


def number_in(text: str) -> float | None:
    """What a box says, as a number. None if it is empty."""
    if not (bare := text.strip().lstrip("$").rstrip("% ")):
        return None
    if not bare.replace(".", "", 1).isdecimal():
        raise PromptlabError(f'"{text}" is not a number. Write one such as 20 or 0.5.')
    return int(bare) if bare.isdecimal() else float(bare)


def as_typed(number: float | None, scale: float = 1) -> str:
    """A number as a box shows it."""
    return "" if number is None else f"{float(number) * scale:.10g}"


def visible(widget: w.Widget, shown: object) -> None:
    widget.layout.display = None if shown else "none"


def _on_show(widget: w.Widget) -> Iterator[w.Widget]:
    if widget.layout.display != "none":
        yield widget
        if isinstance(widget, w.Box) and not isinstance(widget, w.Accordion):
            for child in widget.children:
                yield from _on_show(child)
