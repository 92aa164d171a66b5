"""A prompt and a case become the messages that are sent, with a warning where that looks like a slip."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from promptlab.cases.cells import Frame, as_name, as_text, filled
from promptlab.cases.chats import EXTRAS, SPEAKERS, SYSTEM, input_text, message_text
from promptlab.cases.chats import Messages as Messages
from promptlab.cases.roles import named_like
from promptlab.cases.tables import as_read as as_read
from promptlab.cases.tables import find_column
from promptlab.errors import PromptlabError, listing
from promptlab.inputs.filling import filler_for, is_jinja, names_in
from promptlab.inputs.forms import ROLE_LINE, read_form

# It marks the turns of a Prompty file before that is filled, so that no case can start a turn of its own.
_TURN = secrets.token_hex(16)


@dataclass(frozen=True, slots=True)
class Case:
    """One row of the cases. ``question`` is the input as judges and people read it."""

    row: Mapping[str, Any]
    question: str
    unit: str = ""
    """Cases that share it count once."""
    expects_empty: bool = False
    logged: bool = False
    """Its reference is only what was answered at the time."""
    history: Sequence[dict[str, Any]] = ()
    choices: str = ""
    tools: Sequence[dict[str, Any]] = ()

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def references(self) -> list[str]:
        return self.row.get("references") or []

    @property
    def context(self) -> str:
        return str(self.row.get("context") or "")

    @property
    def system(self) -> str:
        """Its own system message."""
        earlier, given = self.chat()
        return _system_text(earlier or (given if isinstance(given, list) else []))

    def chat(self, *, system: bool = True) -> tuple[Messages, Any]:
        """The history and the input, with the case's system message at the very start or else left out."""
        earlier, given = list(self.history), self.row["input"]
        if isinstance(given, list) and (earlier or not system):
            opening = _opening(given)
            earlier, given = opening + earlier, given[len(opening) :]
        return earlier if system else earlier[len(_opening(earlier)) :], given

    def asked(self, *, system: bool = True) -> str:
        """All that the case itself sends, as text."""
        earlier, given = self.chat(system=system)
        return "\n\n".join(filter(None, [input_text(earlier or None), input_text(given), self.choices]))


def _opening(messages: Sequence[dict[str, Any]]) -> Messages:
    """The system messages before the first turn. A later one is part of the conversation."""
    return list(takewhile(lambda message: message["role"] in SYSTEM, messages))


def _system_text(messages: Messages) -> str:
    return " ".join(" ".join(map(message_text, _opening(messages))).split())


def case_list(cases: Frame, placed: Iterable[str] = (), expected: Iterable[Template] = ()) -> list[Case]:
    """Cases with no input of their own are shown by the columns that the prompts place.

    An empty answer is right where the reference, or one of the ``expected`` texts, is empty.
    """
    columns = [column for name in placed if (column := find_column(cases, name)) not in (None, "context")]
    roles = cases.provenance.roles
    logged = roles.get("reference") in cases.provenance.read
    # A chat that nobody answered does not ask for silence.
    referenced = not logged and "reference" in cases and cases["reference"].notna().any()
    found = []
    for _, row in cases.records():
        empty = (referenced and not row["references"]) or any(not text.fill(row).strip() for text in expected)
        cells = {role: row[roles[role]] for role in EXTRAS if role in roles}
        extras: dict[str, Any] = {
            role: EXTRAS[role](cell, role) for role, cell in cells.items() if filled(cell)
        }
        case = Case(row, "", row["id"], bool(empty), logged, **extras)
        shown = "" if row["input"] else "\n".join(f"{c}: {as_text(row[c])}" for c in columns)
        found.append(replace(case, question="\n\n".join(filter(None, [case.asked(), shown]))))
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
        # A log may hold many answers to one question, which is still asked the same way.
        references = [] if case.logged else case.references
        texts = [case.question, case.context, as_text(case.tools), *references]
        texts += [as_text(case.row[column]) for column in columns]
        keys.append(key := tuple(" ".join(text.split()) for text in texts))
        name = as_name(case.row[group]) if group else ""
        unit = f"{group} {name}" if name else case.id
        units[key] = min(unit, units.get(key, unit))
    return [replace(case, unit=units[key]) for case, key in zip(cases, keys, strict=True)]


def placeholders(text: str) -> list[str]:
    """The names that a prompt of any form places: those in ``{{name}}``, or Jinja's variables."""
    names = [name for piece in _texts_in(read_form(text).messages) for name in names_in(piece)]
    return list(dict.fromkeys(names))


def _texts_in(messages: Messages) -> list[str]:
    texts: list[str] = []
    _each_text(messages, texts.append)
    return texts


def _each_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class Template:
    """A prompt of any form, or other text with placeholders, checked against every case."""

    def __init__(self, text: str, cases: Frame, owner: str) -> None:
        self.text, self._owner = text, owner
        self._form = read_form(text)
        self._messages = self._form.messages
        if self._form.kind == "prompty":
            self._messages = [{"content": ROLE_LINE.sub(rf"{_TURN}\g<1>{_TURN}", self._form.wording)}]
        self._fillers = {piece: filler_for(piece, cases, owner) for piece in _texts_in(self._messages)}
        self.columns = {name: c for filler in self._fillers.values() for name, c in filler.columns.items()}
        fields = cases.provenance.input_fields
        self._places_input = self.places("input") or bool(fields and all(map(self.places, fields)))
        self.sends_context = False
        """Whether the context goes before the question, for want of a place in the prompt."""
        self.keeps_system = True
        """Whether a case's own system message is sent as well."""

    def places(self, column: str) -> bool:
        return column in self.columns.values()

    def fill(self, row: Mapping[str, Any], *, quote: Any = str) -> str:
        if self._form.kind == "text":
            return self._fillers[self.text].fill(row, quote)
        turns = self._turns(row)
        return input_text(turns) if self._form.kind == "prompty" else self._form.written(turns)

    def _turns(self, row: Mapping[str, Any]) -> Messages:
        turns: Messages = _each_text(self._messages, lambda piece: self._fillers[piece].fill(row, str))
        if self._form.kind != "prompty":
            return turns
        pieces = [piece.strip() for piece in ["system", *turns[0]["content"].split(_TURN)]]
        if unknown := [role for role in pieces[::2] if role.lower() not in SPEAKERS]:
            raise PromptlabError(f'{self._owner} gets a turn from "{unknown[0]}". Use user or assistant.')
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        return [{"role": SPEAKERS[role.lower()], "content": text} for role, text in pairs if text]

    def system(self, case: Case) -> str:
        """Its system message for this case, in the form of ``Case.system``."""
        return _system_text(self._turns(case.row))

    def messages(self, case: Case) -> Messages:
        """The prompt, then the case's history and input. Text that places the input is the user's message."""
        earlier, given = case.chat(system=self.keeps_system)
        turns = self._turns({**case.row, "input": given})
        asked = given if isinstance(given, list) else [{"role": "user", "content": given}]
        if self._places_input or not given:
            if self._form.kind == "text":
                turns[0]["role"] = "user"
            at = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=len(turns))
            # A turn that is nothing but a chat input stands for that chat's own turns.
            whole = self._form.kind != "text" and turns[at:] == [
                {"role": "user", "content": input_text(given)}
            ]
            turns, asked = turns[:at], asked if whole else turns[at:]
        elif self._form.kind == "text" and not turns[0]["content"].strip():
            turns = []
        context = f"Context:\n{case.context}" if self.sends_context and case.context else ""
        return _around_question([*turns, *earlier, *asked], context, case.choices)


def _around_question(messages: Messages, before: str, after: str) -> Messages:
    if not before and not after:
        return messages
    if not any(message["role"] == "user" for message in messages):
        messages = [*messages, {"role": "user", "content": ""}]
    at = max(n for n, message in enumerate(messages) if message["role"] == "user")
    content = messages[at]["content"]
    if isinstance(content, list):
        head, tail = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
        content = [*head, *content, *tail]
    else:
        content = "\n\n".join(filter(None, [before, content, after]))
    return [*messages[:at], {**messages[at], "content": content}, *messages[at + 1 :]]


def shared_lines(one: str | None, other: str | None) -> str:
    """What both prompts ask for, which a judge may know without learning which side is which."""
    ours, theirs = (read_form(text or "").wording for text in (one, other))
    known = {line.strip() for line in theirs.splitlines()}
    shared = "\n".join(line for line in ours.splitlines() if line.strip() and line.strip() in known)
    if not is_jinja(ours) and not is_jinja(theirs):
        return shared
    # Some lines of a Jinja text cannot be filled without the rest, so they come as written, with the values.
    names = [name for name in placeholders(one or "") if name in placeholders(other or "")]
    values = [f"{name}: {{{{ {name} | default('') }}}}" for name in names if name.isidentifier()]
    return "\n".join(
        ["{% raw %}" + re.sub(r"\{%-?\s*(end)?raw\s*-?%\}", "", shared) + "{% endraw %}", *values]
    )


_SINGLE_BRACES = re.compile(r"(?<!\{)\{([^{}\n]{1,100})\}(?!\})")


SAME_PROMPTS = "The prompts are the same, so both sides get the same answers."


def prompt_warnings(sides: Mapping[str, str | None], cases: Frame) -> Iterator[str]:
    """``sides`` has each side's prompt, or None where its answers come from elsewhere."""
    prompts, roles = {name: text for name, text in sides.items() if text is not None}, cases.provenance.roles
    placed = {
        side: {find_column(cases, name) for name in placeholders(text)} for side, text in prompts.items()
    }
    for side, text in prompts.items():
        for column in sorted(filter(None, placed[side])):
            if column == roles.get("reference") or (column != "target" and named_like("reference", column)):
                yield f'The {side} prompt places "{column}", which looks like the answer that is expected.'
        for name in dict.fromkeys(_SINGLE_BRACES.findall(read_form(text).wording)):
            if name.strip()[:1].isalnum() and find_column(cases, name):
                yield f"The {side} prompt sends {{{name}}} as it stands. To fill it in, write {{{{{name}}}}}."
        if settings := read_form(text).settings:
            yield f"The {side} prompt's file sets {listing(settings)}. Only the experiment's `model` applies."
    if len(prompts) == len(sides) > 1 and len(set(prompts.values())) == 1:
        yield SAME_PROMPTS
