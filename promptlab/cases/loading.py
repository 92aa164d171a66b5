"""Cases and golden sets, from the user's own files."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from promptlab import files
from promptlab.cases.cells import Frame, as_name, as_text, build_frame, column_key, plain
from promptlab.cases.roles import ROLES, USUAL_NAMES, assign_roles
from promptlab.cases.tables import Source, find_column, place, read_table
from promptlab.errors import PromptlabError, listing

# promptfoo and LangSmith nest a case's fields. Each becomes a column, named as in their CSV files.
_NESTED = {"vars": "", "inputs": "input_", "outputs": "output_"}
_LIST = re.compile(r"""\s*\[\s*[\]{"'\d]""")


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
) -> Frame:
    """`answers` names the columns that hold answers under test, and `placed` those that a prompt places."""
    columns = columns or {}
    table = _unnest(read_table(source, [*USUAL_NAMES, *filter(None, columns.values()), *answers, *placed]))
    if table.empty:
        raise PromptlabError(f"{table.provenance.source}: no cases. Add a row for each, with an input.")
    roles = assign_roles(table, columns, answers, placed)
    fields: dict[str, list[Any]] = {"input": _inputs(table, roles.get("input"), placed)}
    fields = {"id": _ids(table, roles, fields["input"], answers), **fields}
    if "reference" in roles or "references" in roles:
        accepted = _references(table, roles)
        fields |= {"reference": [texts[0] if texts else None for texts in accepted], "references": accepted}
    if "context" in roles:
        fields["context"] = _contexts(table, roles["context"])
    for name in table.columns:
        # A column that has a role's name without the role steps aside, so that it is not read as one.
        if name not in ROLES or roles.get(name) != name:
            fields[f"original_{name}" if name in ROLES else name] = table[name].tolist()
    cases = build_frame(fields, table.index, table.provenance.source, table.provenance.unit)
    cases.provenance = replace(cases.provenance, roles=roles)
    return cases


def input_text(input: object) -> str:
    """A case's input as text, with chat messages as a transcript."""
    if not isinstance(input, list) or not _is_chat(input):
        return as_text(input)
    return "\n\n".join(f"{message.get('role')}: {message_text(message)}" for message in input)


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    shown = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    return "\n".join(_texts([*shown, message.get("tool_calls")]))


def _is_chat(value: list[Any]) -> bool:
    objects = all(isinstance(item, dict) for item in value)
    return objects and any("role" in item and "content" in item for item in value)


def _unnest(table: Frame) -> Frame:
    fields = {name: table[name].tolist() for name in table.columns}
    for name in table.columns:
        cells, prefix = fields[name], _NESTED.get(column_key(name))
        if prefix is None or not all(cell is None or isinstance(cell, dict) for cell in cells):
            continue
        for key in dict.fromkeys(key for cell in cells for key in cell or ()):
            values = [(cell or {}).get(key) for cell in cells]
            if fields.setdefault(prefix + key, values) != values:
                fields[f"{name}.{key}"] = values
        if prefix:
            del fields[name]
    for name in list(fields):
        if name.startswith("vars."):
            fields.setdefault(name.removeprefix("vars."), fields[name])
    return build_frame(fields, table.index, table.provenance.source, table.provenance.unit)


def _listed(cell: Any, where: str) -> Any:
    """A cell that spells out a list, as that list: a spreadsheet has no other way to keep one."""
    if isinstance(cell, str) and _LIST.match(cell):
        # DataFrame.to_csv writes a list the way Python prints it.
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return plain(parse(cell.strip()), where)
    return cell


def _contexts(table: Frame, column: str) -> list[str]:
    cells = table[column].tolist()
    # The other names are those of lists of passages. A plain "context" may be JSON that is meant as text.
    if column_key(column).endswith(("contexts", "retrievalcontext")):
        cells = [_listed(cell, place(table, index)) for index, cell in zip(table.index, cells, strict=True)]
    return ["\n\n".join(_texts(cell)) for cell in cells]


def _texts(cell: Any) -> list[str]:
    texts = map(as_text, cell if isinstance(cell, list) else [cell])
    return [text for text in texts if text.strip()]


def _inputs(table: Frame, column: str | None, placed: Collection[str]) -> list[Any]:
    if column is None:
        return [""] * len(table)
    optional = bool({find_column(table, name) for name in placed} - {column, None})
    inputs: list[Any] = []
    for index, cell in zip(table.index, table[column], strict=True):
        where = place(table, index)
        value = _listed(cell, where)
        if isinstance(value, dict):
            value = value["messages"] if list(value) == ["messages"] else [value]
        if isinstance(value, list) and _is_chat(value):
            inputs.append([_message(message, where) for message in value])
        elif optional or _texts(cell):
            inputs.append(as_text(cell))
        else:
            raise PromptlabError(f'{where}: "{column}" is empty. Fill in the input or remove the case.')
    return inputs


def _message(message: dict[str, Any], where: str) -> dict[str, Any]:
    # Parquet gives every message every field, and providers refuse the null ones.
    kept = {key: value for key, value in message.items() if value is not None}
    if "role" not in kept or not {"content", "tool_calls", "function_call"} & set(kept):
        raise PromptlabError(f'{where}: a chat message is incomplete. Give each a "role" and a "content".')
    if not isinstance(kept.get("content", ""), list):
        kept["content"] = as_text(kept["content"]) if "content" in kept else None
    return kept


def _references(table: Frame, roles: Mapping[str, str]) -> list[list[str]]:
    nothing = [None] * len(table)
    firsts, others = (
        table[roles[role]] if role in roles else nothing for role in ("reference", "references")
    )
    accepted = []
    for index, first, more in zip(table.index, firsts, others, strict=True):
        # A list of objects, such as tool calls, is one structured answer and not a choice of answers.
        if isinstance(first, list) and any(isinstance(item, dict | list) for item in first):
            first = as_text(first)
        accepted.append(list(dict.fromkeys(_texts(first) + _texts(_listed(more, place(table, index))))))
    return accepted


def _ids(table: Frame, roles: Mapping[str, str], inputs: list[Any], answers: Collection[str]) -> list[str]:
    ids = list(map(as_name, table[roles["id"]])) if "id" in roles else [""] * len(table)
    if not all(ids):
        made = _content_ids(table.drop(columns=[c for a in answers if (c := find_column(table, a))]), inputs)
        ids = [given or fallback for given, fallback in zip(ids, made, strict=True)]
    if repeated := [name for name, count in Counter(ids).items() if count > 1]:
        first, second, *_ = (
            index for index, name in zip(table.index, ids, strict=True) if name == repeated[0]
        )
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
