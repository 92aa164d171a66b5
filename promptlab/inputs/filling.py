"""Filling one piece of text from a case: by plain placeholders, or through Jinja's sandbox."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from promptlab.cases.cells import Frame, Passages, as_text, structured
from promptlab.cases.chats import input_text
from promptlab.cases.tables import find_column, place
from promptlab.errors import PromptlabError, listing

_BRACES = re.compile(r"\{\{([^{}]{1,200})\}\}")
_NAME = re.compile(r"\w[\w .-]*")
# A statement, a comment, or an expression that is more than a name. JSON in doubled braces is none of them.
_JINJA = re.compile(
    r"\{%.*?%\}|\{#\s.*?#\}|\{\{-\s.*?\}\}"
    r"""|\{\{\s*(?:\(*[^\W\d]\w*\s*(?:[|\[(~+*/<>=!.-]|\s\w)|(["'])[^"'\n]*\1\s*(?:[|~.]|if\b)).*?\}\}""",
    re.DOTALL,
)
# Mustache's sections and partials, and the variables of Semantic Kernel and Go.
_FOREIGN = re.compile(r"\{\{(?:[#^/>&] ?[^\W\d][^{}]*|\s*[$.][^\W\d]\w*\s*)\}\}")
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
        return (
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )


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


def is_jinja(text: str) -> bool:
    return any(not _NAME.fullmatch(found[0].strip("{} ")) for found in _JINJA.finditer(text))


def _variables(text: str) -> list[str]:
    return sorted(meta.find_undeclared_variables(_SANDBOX.parse(text)), key=text.find)


def names_in(text: str) -> list[str]:
    """The names in ``{{name}}``, or Jinja's variables. Other braces, as in JSON, are text."""
    if is_jinja(text):
        with suppress(jinja2.TemplateSyntaxError):
            return _variables(text)
    return list(dict.fromkeys(n for found in _BRACES.findall(text) if _NAME.fullmatch(n := found.strip())))


def as_read(cases: Frame, column: str) -> str:
    """The input's or the context's own column stands for the role, which has its lists parsed."""
    return next((role for role in ("input", "context") if cases.provenance.roles.get(role) == column), column)


class Filler:
    """One text, checked against every case before any is filled."""

    def __init__(self, text: str, cases: Frame, owner: str) -> None:
        self._text, self._owner = text, owner
        if tag := _FOREIGN.search(text):
            raise PromptlabError(
                f"{owner} has {tag[0]}, a mustache section or another language's tag, which is not rendered. "
                "Write it in Jinja, as {{name}}, {% if name %}…{% endif %} or a {% for %} loop."
            )
        self._jinja = self._compiled(cases)
        names = _variables(text) if self._jinja else [name.strip() for name in _BRACES.findall(text)]
        self.columns = {name: as_read(cases, c) for name in names if (c := find_column(cases, name))}
        if self._jinja:
            self._rehearse(cases)
            return
        for name in names:
            if name not in self.columns and _NAME.fullmatch(name):
                raise PromptlabError(
                    f'{cases.provenance.source}: no "{name}" column, which {owner} needs. Add it or '
                    f"remove the placeholder. The columns are {listing(cases.columns)}."
                )
            if name in self.columns and (absent := cases[self.columns[name]].isna()).any():
                raise PromptlabError(
                    f'{place(cases, absent.idxmax())}: no "{name}" field, which {owner} needs. '
                    "Add it or remove the placeholder."
                )

    def _compiled(self, cases: Frame) -> jinja2.Template | None:
        tags = [tag[0] for tag in _JINJA.finditer(self._text) if not find_column(cases, tag[0][2:-2].strip())]
        if not tags:
            return None
        try:
            return _SANDBOX.from_string(self._text)
        except jinja2.TemplateSyntaxError as error:
            # Braces that are not Jinja and name no column are just text.
            words = re.findall(r"\w+", " ".join(filter(is_jinja, tags)))
            if not any(word.startswith("end") or find_column(cases, word) for word in words):
                return None
            raise PromptlabError(
                f"{self._owner}, line {error.lineno}: not valid Jinja ({error.message}). Correct it, or put "
                "braces that are text between {% raw %} and {% endraw %}."
            ) from None

    def _rehearse(self, cases: Frame) -> None:
        for index, cells in zip(cases.index, cases.to_numpy(object), strict=True):
            try:
                self.fill(dict(zip(cases.columns, cells, strict=True)), str)
            except PromptlabError as error:
                raise PromptlabError(f"{place(cases, index)}: {error}") from None

    def fill(self, row: Mapping[str, Any], quote: Callable[[str], Any]) -> str:
        """Fill in one pass, so that braces in a case stay text."""
        if self._jinja:
            values = {name: _value(name, row[column]) for name, column in self.columns.items()}
            try:
                return self._jinja.render({**values, _QUOTE: quote})
            except Exception as error:
                # An expression can fail in any of Python's ways.
                raise PromptlabError(
                    f"Jinja cannot fill {self._owner} ({error}). The columns are {listing(row.keys())}, and "
                    "`| float` makes one a number. Put braces that are text in {% raw %}…{% endraw %}."
                ) from None

        def value(match: re.Match[str]) -> str:
            column = self.columns.get(match[1].strip())
            return match[0] if column is None else str(quote(input_text(row[column])))

        return _BRACES.sub(value, self._text)
