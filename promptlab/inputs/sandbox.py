"""Filling a Jinja text from a case, in Jinja's sandbox. Only a prompt that needs it imports this."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from promptlab.cases.cells import Frame, Passages, as_text, structured
from promptlab.cases.chats import input_text
from promptlab.cases.tables import as_read, find_column, place
from promptlab.errors import PromptlabError, listing

InvalidJinja = jinja2.TemplateSyntaxError
# No template can spell this name.
_QUOTE = "the quoting"


class _Absent(jinja2.Undefined):
    """A cell that this case leaves out is false, as an empty one is. It still cannot be printed."""

    def __str__(self) -> str:
        self._fail_with_undefined_error()

    def __eq__(self, other: object) -> bool:
        return other is None or other == ""


class _Cell(str):
    """A spreadsheet has only text, which must test and loop as the value that it spells."""

    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return self.strip().lower() not in ("", "false", "0")

    def __iter__(self) -> Iterator[str]:
        return iter([str(self)] if self else [])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            return self.lower() == as_text(other)
        return str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


class _Items(list[Any]):
    """A list that prints as a plain placeholder would print it."""

    text = ""

    def __str__(self) -> str:
        return self.text


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # In order.items, the field is meant and not the method.
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


@jinja2.pass_context
def _printed(context: Any, value: Any) -> Any:
    return context[_QUOTE](str(value) if isinstance(value, _Items | jinja2.Undefined) else input_text(value))


_SANDBOX = _Sandbox(undefined=jinja2.StrictUndefined, finalize=_printed)
_SANDBOX.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
# These two are promptfoo's. Chance would make every run's requests new.
_SANDBOX.filters |= {"dump": _SANDBOX.filters["tojson"], "load": structured}
del _SANDBOX.filters["random"]
_SANDBOX.globals = {name: _SANDBOX.globals[name] for name in ("range", "dict", "namespace")}


def _value(name: str, cell: Any) -> Any:
    if cell is None:
        return _Absent(name=name)
    value = cell.parts if isinstance(cell, Passages) else structured(cell)
    if isinstance(value, list):
        value = _Items(value)
        value.text = input_text(cell)
    return _Cell(value) if isinstance(value, str) else value


def variables(text: str) -> list[str]:
    return sorted(meta.find_undeclared_variables(_SANDBOX.parse(text)), key=text.find)


class JinjaFiller:
    """It is tried on every case before any is sent."""

    def __init__(self, text: str, cases: Frame, owner: str) -> None:
        self._template, self._owner = _SANDBOX.from_string(text), owner
        self.columns = {
            name: as_read(cases, c) for name in variables(text) if (c := find_column(cases, name))
        }
        for index, row in cases.records():
            try:
                self.fill(row, str)
            except PromptlabError as error:
                raise PromptlabError(f"{place(cases, index)}: {error}") from None

    def fill(self, row: Mapping[str, Any], quote: Callable[[str], Any]) -> str:
        values = {name: _value(name, row[column]) for name, column in self.columns.items()}
        try:
            return self._template.render({**values, _QUOTE: quote})
        except Exception as error:
            # An expression can fail in any of Python's ways.
            raise PromptlabError(
                f"Jinja cannot fill {self._owner} ({error}). The columns are {listing(row.keys())}, and "
                "`| float` makes one a number. Put braces that are text in {% raw %}…{% endraw %}."
            ) from None
