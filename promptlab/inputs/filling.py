"""Filling one piece of text from a case: by plain placeholders, or through Jinja's sandbox."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from promptlab.cases.cells import Frame
from promptlab.cases.chats import input_text
from promptlab.cases.tables import as_read, find_column, place
from promptlab.errors import PromptlabError, listing

if TYPE_CHECKING:
    from promptlab.inputs.sandbox import JinjaFiller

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


def is_jinja(text: str) -> bool:
    return any(not _NAME.fullmatch(found[0].strip("{} ")) for found in _JINJA.finditer(text))


def names_in(text: str) -> list[str]:
    """The names in ``{{name}}``, or Jinja's variables. Other braces, as in JSON, are text."""
    if is_jinja(text):
        from promptlab.inputs.sandbox import InvalidJinja, variables

        with suppress(InvalidJinja):
            return variables(text)
    return [name for name in map(str.strip, _BRACES.findall(text)) if _NAME.fullmatch(name)]


def filler_for(text: str, cases: Frame, owner: str) -> PlainFiller | JinjaFiller:
    """What fills this text. It is checked against every case before any is filled."""
    if tag := _FOREIGN.search(text):
        raise PromptlabError(
            f"{owner} has {tag[0]}, a mustache section or another language's tag, which is not rendered. "
            "Write it in Jinja, as {{name}}, {% if name %}…{% endif %} or a {% for %} loop."
        )
    if tags := [tag[0] for tag in _JINJA.finditer(text) if not find_column(cases, tag[0][2:-2].strip())]:
        from promptlab.inputs.sandbox import InvalidJinja, JinjaFiller

        try:
            return JinjaFiller(text, cases, owner)
        except InvalidJinja as error:
            # Braces that are not Jinja and name no column are just text.
            words = re.findall(r"\w+", " ".join(filter(is_jinja, tags)))
            if any(word.startswith("end") or find_column(cases, word) for word in words):
                raise PromptlabError(
                    f"{owner}, line {error.lineno}: not valid Jinja ({error.message}). Correct it, or put "
                    "braces that are text between {% raw %} and {% endraw %}."
                ) from None
    return PlainFiller(text, cases, owner)


class PlainFiller:
    def __init__(self, text: str, cases: Frame, owner: str) -> None:
        self._text = text
        names = [name.strip() for name in _BRACES.findall(text)]
        self.columns = {name: as_read(cases, c) for name in names if (c := find_column(cases, name))}
        for name in names:
            if name not in self.columns and _NAME.fullmatch(name):
                remedy = "Add it or remove the placeholder"
                if name in ("reference", "context"):
                    remedy = f"Add it, or name its column in `columns: {{{name}: ...}}`"
                raise PromptlabError(
                    f'{cases.provenance.source}: no "{name}" column, which {owner} needs. '
                    f"{remedy}. The columns are {listing(cases.columns)}."
                )
            if name in self.columns and (absent := cases[self.columns[name]].isna()).any():
                raise PromptlabError(
                    f'{place(cases, absent.idxmax())}: no "{name}" field, which {owner} needs. '
                    "Add it or remove the placeholder."
                )

    def fill(self, row: Mapping[str, Any], quote: Callable[[str], Any]) -> str:
        """Fill in one pass, so that braces in a case stay text."""

        def value(match: re.Match[str]) -> str:
            column = self.columns.get(match[1].strip())
            return match[0] if column is None else str(quote(input_text(row[column])))

        return _BRACES.sub(value, self._text)
