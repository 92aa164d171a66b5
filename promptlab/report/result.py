"""What every result can do: show itself in a notebook or a terminal, and write itself out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

from promptlab.files import StrPath, export
from promptlab.report import plain
from promptlab.report.page import Block

CARDS_IN_BRIEF = 5


class Presentable(ABC):
    title = "promptlab"

    @abstractmethod
    def blocks(self, *, full: bool) -> list[Block]:
        """The page: all of it for a report, or the gist."""

    def to_html(self, path: StrPath | None = None) -> str:
        """One self-contained page. It is also written to ``path``, if given."""
        from promptlab.report.html import document

        return written(document(self.title, self.blocks(full=True)), path)

    def to_markdown(self, path: StrPath | None = None) -> str:
        """A summary for a pull request."""
        return written(plain.markdown(self.blocks(full=False)), path)

    def _repr_html_(self) -> str:
        from promptlab.report.html import fragment

        return fragment(self.blocks(full=False))

    def __repr__(self) -> str:
        return plain.terminal(self.blocks(full=False))


class Written(str):
    """Text that is now in a file. As a cell's result it shows where, not the whole text."""

    path: StrPath

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"Wrote {self.path}")


def written(text: str, path: StrPath | None) -> str:
    if path is None:
        return text
    result = Written(text)
    result.path = export(path, text)
    return result


def drawing(draw: Callable[[ModuleType, Any], object], rows: float, description: str) -> Callable[[], str]:
    """A plot that is drawn only when a page needs it. ``draw`` gets the plots module and an Axes."""

    def render() -> str:
        from promptlab.report import plots

        return plots.svg(lambda ax: draw(plots, ax), rows, description)

    return render


def without_nan(data: Any) -> Any:
    """For JSON, in which an unknown figure is null."""
    if isinstance(data, dict):
        return {key: without_nan(value) for key, value in data.items()}
    if isinstance(data, list):
        return [without_nan(value) for value in data]
    if isinstance(data, float):
        return None if data != data else float(data)
    return data
