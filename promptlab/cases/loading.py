"""Cases and golden sets, from the user's own files."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from promptlab import files
from promptlab.cases.cells import (
    Frame,
    Passages,
    as_name,
    as_text,
    build_frame,
    column_key,
    structured,
    texts_of,
)
from promptlab.cases.chats import as_chat, turn_text
from promptlab.cases.chats import input_text as input_text
from promptlab.cases.chats import message_text as message_text
from promptlab.cases.layouts import DEEPEVAL, Arranged, PromptfooTests
from promptlab.cases.roles import ROLES, USUAL_NAMES, assign_roles, named_like
from promptlab.cases.tables import Source, find_column, place, read_table, sample_lines, sampled
from promptlab.cases.text import read_bytes
from promptlab.errors import PromptlabError, listing

LAST_TURN = "last_turn"
"""The column that gets the assistant's turn at the end of a chat."""


def load_cases(source: Source, columns: Mapping[str, str | None] | None = None) -> Frame:
    """Read cases from a file, a DataFrame or a list of dicts.

    The result has `id` and `input`; `reference`, `references` and `context` where the source has them;
    and the source's own columns. `columns` maps a role to its column, or to "" for none, and
    `attrs["roles"]` says which column was taken for what.
    """
    cases = read_cases(source, columns)
    cases.attrs = {"roles": cases.provenance.roles}
    return cases


def read_cases(
    source: Source,
    columns: Mapping[str, str | None] | None = None,
    *,
    answers: Collection[str] = (),
    placed: Collection[str] = (),
    sample: int | None = None,
    folder: Path = Path(),
) -> Frame:
    """`answers` names the columns that hold answers under test, and `placed` those that a prompt places."""
    columns = columns or {}
    table = _read(source, [*USUAL_NAMES, *filter(None, columns.values()), *answers, *placed], sample, folder)
    if table.empty:
        raise PromptlabError(f"{table.provenance.source}: no cases. Add a row for each, with an input.")
    arranged = Arranged(table, columns.get("input"), placed)
    table, settled = arranged.table, dict(arranged.roles)
    spoken_for = {find_column(table, name) for name in [*answers, *placed]}
    own_reference = any(named_like("reference", name) and any(table[name]) for name in table.columns)
    if own_reference or settled.get("reference") in spoken_for:
        settled.pop("reference", None)
    roles = assign_roles(table, settled | dict(columns), answers, placed)
    inputs, last_turns = _inputs(table, roles.get("input"), placed)
    fields: dict[str, list[Any]] = {"id": _ids(table, roles, inputs, answers), "input": inputs}
    if any(last_turns) and LAST_TURN not in table:
        # A side's answer cannot also be the reference that it is graded against.
        sides = [name for name in answers if name in (LAST_TURN, "reference") and name not in table]
        sides += [roles["input"]] if roles["input"] in {find_column(table, name) for name in answers} else []
        table[sides[0] if sides else LAST_TURN] = np.array(last_turns, dtype=object)
        if not sides and "reference" not in {*roles, *columns}:
            roles["reference"] = LAST_TURN
            arranged.read.append(LAST_TURN)
    if "reference" in roles or "references" in roles:
        accepted = _references(table, roles)
        fields |= {"reference": [texts[0] if texts else None for texts in accepted], "references": accepted}
    if "context" in roles:
        fields["context"] = [_context(cell, DEEPEVAL.issubset(table)) for cell in table[roles["context"]]]
    for name in table.columns:
        # A column that has a role's name without the role steps aside, so that it is not read as one.
        if name not in ROLES or roles.get(name) != name:
            fields[f"original_{name}" if name in ROLES else name] = table[name].tolist()
    cases = build_frame(fields, table.index, table.provenance.source, table.provenance.unit)
    cases.provenance = replace(
        cases.provenance, roles=roles, read=tuple(arranged.read), input_fields=tuple(arranged.input_fields)
    )
    return cases


def _read(source: Source, expected: list[str], sample: int | None, folder: Path) -> Frame:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    tests = PromptfooTests([path.parent, folder] if path else [folder])
    suffix = path.suffix.lower() if path else ""
    table = tests.from_config(path) if path else None
    if path and sample and suffix in (".jsonl", ".ndjson"):
        table = sample_lines(read_bytes(path), str(path), sample)
    if table is None:
        table = read_table(source, expected, spelled=True)
    table = tests.expanded(table, sheet=suffix in (".csv", ".xlsx"))
    return table.iloc[sampled(len(table), sample)] if sample else table


def _context(cell: Any, bars: bool) -> str:
    parts = structured(cell)
    if bars and isinstance(parts, str):
        parts = parts.split("|")
    if not isinstance(parts, list):
        return "".join(texts_of(cell))
    # Records that are spelled out in a cell are JSON that is meant as text.
    as_written = isinstance(cell, str) and not all(isinstance(part, str) for part in parts)
    context = Passages(cell if as_written else "\n\n".join(texts_of(parts)))
    context.parts = parts
    return context


def _inputs(table: Frame, column: str | None, placed: Collection[str]) -> tuple[list[Any], list[str | None]]:
    """Each input, and the assistant's turn that ended it, which is never sent."""
    if column is None:
        return [""] * len(table), []
    optional = bool({find_column(table, name) for name in placed} - {column, None})
    inputs, last_turns = [], []
    for index, cell in zip(table.index, table[column], strict=True):
        where = place(table, index)
        value = structured(cell)
        if isinstance(value, dict) and list(value) == ["messages"]:
            value = value["messages"]
        chat = as_chat(value, where)
        ending: list[str] = []
        while chat and chat[-1]["role"] == "assistant":
            ending.insert(0, turn_text(chat.pop()))
        if ending and all(message["role"] == "system" for message in chat or []):
            raise PromptlabError(f"{where}: the chat has no turn to answer. Add one or remove the case.")
        if not chat and not optional and not texts_of(cell):
            raise PromptlabError(f'{where}: "{column}" is empty. Fill in the input or remove the case.')
        inputs.append(chat or as_text(cell))
        last_turns.append("\n\n".join(ending) or None)
    return inputs, last_turns


def _references(table: Frame, roles: Mapping[str, str]) -> list[list[str]]:
    nothing = [None] * len(table)
    firsts = table[roles["reference"]] if "reference" in roles else nothing
    others = table[roles["references"]] if "references" in roles else nothing
    accepted = []
    for first, more in zip(firsts, others, strict=True):
        # A list of objects, such as tool calls, is one structured answer and not a choice of answers.
        if isinstance(first, list) and any(isinstance(item, dict | list) for item in first):
            first = as_text(first)
        accepted.append(list(dict.fromkeys(texts_of(first) + texts_of(structured(more)))))
    return accepted


def _ids(table: Frame, roles: Mapping[str, str], inputs: list[Any], answers: Collection[str]) -> list[str]:
    ids = list(map(as_name, table[roles["id"]])) if "id" in roles else [""] * len(table)
    if not all(ids):
        made = _content_ids(table.drop(columns=[c for a in answers if (c := find_column(table, a))]), inputs)
        ids = [given or fallback for given, fallback in zip(ids, made, strict=True)]
    if repeated := [name for name, count in Counter(ids).items() if count > 1]:
        first, second, *_ = table.index[[name == repeated[0] for name in ids]]
        raise PromptlabError(
            f'{place(table, second)}: the id "{repeated[0]}" is also on {table.provenance.unit} {first}. '
            f'Repeated ids: {listing(repeated)}. Give each case its own, or set `columns: {{id: ""}}`.'
        )
    return ids


def _content_ids(table: Frame, inputs: list[Any]) -> list[str]:
    """Ids from the input alone where it is unique, so that labels and baselines outlive other edits."""
    digests = [_digest([input_text(value)]) for value in inputs]
    shared = Counter(digests)
    keys = list(map(column_key, table.columns))
    seen: Counter[str] = Counter()
    ids = []
    for digest, value, row in zip(digests, inputs, table.to_numpy(), strict=True):
        if shared[digest] > 1 or not value:
            cells = zip(keys, map(as_name, row), strict=True)
            digest = _digest([input_text(value), *sorted(f"{key}={text}" for key, text in cells if text)])
        seen[digest] += 1
        ids.append(digest if seen[digest] == 1 else f"{digest}-{seen[digest]}")
    return ids


def _digest(texts: Iterable[str]) -> str:
    # The prefix stops a spreadsheet from reading an id such as 12e345 as a number.
    return "case-" + files.digest([as_name(text) for text in texts])
