"""A prompt and a case become the messages that are sent, with a warning where that looks like a slip."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from promptlab.cases.cells import Frame, as_name, as_text
from promptlab.cases.loading import input_text
from promptlab.cases.roles import named_like
from promptlab.cases.tables import find_column, place
from promptlab.errors import PromptlabError, listing

Messages = list[dict[str, Any]]

_BRACES = re.compile(r"\{\{([^{}]{1,200})\}\}")
_NAME = re.compile(r"\w[\w .-]*")


@dataclass(frozen=True, slots=True)
class Case:
    """One row of the cases. ``question`` is the input as judges and people read it."""

    row: Mapping[str, Any]
    question: str
    unit: str = ""
    """Cases that share it count once."""
    expects_empty: bool = False

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def references(self) -> list[str]:
        return self.row.get("references") or []

    @property
    def context(self) -> str:
        return self.row.get("context") or ""


def case_list(cases: Frame, placed: Iterable[str] = (), expected: Iterable["Template"] = ()) -> list[Case]:
    """Cases with no input of their own are shown by the columns that the prompts place.

    An empty answer is right where the reference, or one of the ``expected`` texts, is empty.
    """
    columns = [column for name in placed if (column := find_column(cases, name)) not in (None, "context")]
    referenced = "reference" in cases and cases["reference"].notna().any()
    found = []
    for values in cases.to_numpy(object):
        row = dict(zip(cases.columns, values, strict=True))
        question = input_text(row["input"]) or "\n".join(f"{c}: {as_text(row[c])}" for c in columns)
        empty = (referenced and not row["references"]) or any(not text.fill(row).strip() for text in expected)
        found.append(Case(row, question, row["id"], bool(empty)))
    return found


def in_units(cases: list[Case], used: Iterable[str], group: str | None) -> list[Case]:
    """Put related cases in one unit: those of one ``group``, and those that ask the same.

    ``used`` names the columns that the answers depend on. Where one case is in several groups, as a
    "thanks" is in many conversations, its copies join one of them, which leaves the groups apart.
    """
    columns = sorted(set(used))
    keys = []
    units: dict[tuple[str, ...], str] = {}
    for case in cases:
        texts = [case.question, case.context, *case.references, *(as_text(case.row[c]) for c in columns)]
        keys.append(key := tuple(" ".join(text.split()) for text in texts))
        name = as_name(case.row[group]) if group else ""
        unit = f"{group} {name}" if name else case.id
        units[key] = min(unit, units.get(key, unit))
    return [replace(case, unit=units[key]) for case, key in zip(cases, keys, strict=True)]


def placeholders(text: str) -> list[str]:
    """The names in ``{{name}}``. Other braces, as in JSON, are text."""
    return list(dict.fromkeys(n for found in _BRACES.findall(text) if _NAME.fullmatch(n := found.strip())))


def as_read(cases: Frame, column: str) -> str:
    """The input's or the context's own column stands for the role, which has its lists parsed."""
    return next((role for role in ("input", "context") if cases.provenance.roles.get(role) == column), column)


class Template:
    """Text with ``{{column}}`` placeholders, checked against every case before any is filled."""

    def __init__(self, text: str, cases: Frame, owner: str) -> None:
        self.text = text
        found = {name.strip(): find_column(cases, name.strip()) for name in _BRACES.findall(text)}
        for name in placeholders(text):
            if found[name] is None:
                raise PromptlabError(
                    f'{cases.provenance.source}: no "{name}" column, which {owner} needs. Add it or '
                    f"remove the placeholder. The columns are {listing(cases.columns)}."
                )
        self.columns = {name: as_read(cases, column) for name, column in found.items() if column}
        for name, column in self.columns.items():
            if (absent := cases[column].isna()).any():
                raise PromptlabError(
                    f'{place(cases, absent.idxmax())}: no "{name}" field, which {owner} needs. '
                    "Add it or remove the placeholder."
                )

    def places(self, column: str) -> bool:
        return column in self.columns.values()

    def fill(self, row: Mapping[str, Any], *, quote: Any = str) -> str:
        """Fill in one pass, so that braces in a case stay text."""

        def value(match: re.Match[str]) -> str:
            column = self.columns.get(match[1].strip())
            return match[0] if column is None else str(quote(input_text(row[column])))

        return _BRACES.sub(value, self.text) if self.columns else self.text

    def messages(self, case: Case) -> Messages:
        """The prompt is the system message, unless it places the input itself."""
        prompt, given = self.fill(case.row), case.row["input"]
        if self.places("input") or not given:
            return [{"role": "user", "content": prompt}]
        turns = given if isinstance(given, list) else [{"role": "user", "content": given}]
        return [{"role": "system", "content": prompt}, *turns] if prompt.strip() else turns


def shared_lines(one: str | None, other: str | None) -> str:
    """What both prompts ask for, which a judge may know without learning which side is which."""
    theirs = {line.strip() for line in (other or "").splitlines()}
    return "\n".join(line for line in (one or "").splitlines() if line.strip() and line.strip() in theirs)


_SINGLE_BRACES = re.compile(r"(?<!\{)\{([^{}\n]{1,100})\}(?!\})")


def prompt_warnings(sides: Mapping[str, str | None], cases: Frame) -> Iterator[str]:
    """``sides`` has each side's prompt, or None where its answers come from elsewhere."""
    prompts, roles = {name: text for name, text in sides.items() if text is not None}, cases.provenance.roles
    placed = {
        side: {find_column(cases, name) for name in placeholders(text)} for side, text in prompts.items()
    }
    blind = [side for side in prompts if not placed[side] & {"context", roles.get("context", "context")}]
    # A baseline alone may lack it on purpose: adding the context can be the very change under test.
    if "context" in cases and blind and (len(blind) == len(prompts) or blind != ["baseline"]):
        whose = "no prompt places" if len(blind) == len(prompts) else f"the {blind[-1]} prompt does not place"
        yield f"The cases have a context that {whose}, so the model does not see it. Add {{{{context}}}}."
    for side, text in prompts.items():
        for column in sorted(filter(None, placed[side])):
            if column == roles.get("reference") or (column != "target" and named_like("reference", column)):
                yield f'The {side} prompt places "{column}", which looks like the answer that is expected.'
        for name in dict.fromkeys(_SINGLE_BRACES.findall(text)):
            if name.strip()[:1].isalnum() and find_column(cases, name):
                yield f"The {side} prompt sends {{{name}}} as it stands. To fill it in, write {{{{{name}}}}}."
    if len(prompts) == len(sides) > 1 and len(set(prompts.values())) == 1:
        yield "The prompts are the same, so both sides get the same answers."
