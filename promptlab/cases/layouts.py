"""Where other tools keep the parts of a case, and moving those parts into columns."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from promptlab.cases.cells import Frame, as_text, build_frame, column_key, dig, filled, structured, texts_of
from promptlab.cases.chats import as_chat, as_message, turn_text
from promptlab.cases.roles import by_name, named_like
from promptlab.cases.tables import from_records, place, read_table
from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError


class Layout(NamedTuple):
    """Dotted paths into a row. Of the ``answers``, the first that holds a message is taken."""

    chat: str
    system: str = "system"
    tools: str = "tools"
    answers: tuple[str, ...] = ()


_COMPLETIONS = ("response.choices.0.message", "response.body.choices.0.message", "choices.0.message")
_OUTPUTS = ("output.choices.0.message", "output.messages.-1", "output", "preferred_output.0")
_RUNS = ("output_choices.0.message", "output_generations.0.0.message", "output_messages.-1", "output_message")
LAYOUTS = {
    "OpenAI fine-tuning and flat logs": Layout("messages", answers=_COMPLETIONS),
    "OpenAI request logs": Layout("request.messages", "request.system", "request.tools", _COMPLETIONS),
    "OpenAI batches": Layout("body.messages", "body.system", "body.tools", _COMPLETIONS),
    "Langfuse calls, OpenAI preferences": Layout("input.messages", "input.system", "input.tools", _OUTPUTS),
    "Langfuse generations": Layout("input", system="", answers=_OUTPUTS),
    "LangSmith": Layout("input_messages", "input_system", "input_tools", _RUNS),
    "ShareGPT": Layout("conversations"),
    "Chatbot Arena": Layout("conversation"),
    "DeepEval conversations": Layout("turns"),
}
# The fields of these objects become columns, named as in promptfoo's and LangSmith's own CSV files.
_NESTED = {"vars": "", "inputs": "input_", "outputs": "output_", "input": ""}
_LANGFUSE = ("expected_output", "dataset_id", "trace_id", "session_id")
# DeepEval joins passages with bars when it saves a CSV file.
DEEPEVAL = {"actual_output", "retrieval_context", "source_file"}
_FILE = "file://"
_CONFIG = re.compile(r"""defaultTest|scenarios|file://|tests"?:[\s\["'-]*\S+\.\w+""")
_NEEDS_RUNNING = (".js", ".cjs", ".mjs", ".ts", ".py", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
_MOST_CASES = 100_000


class Arranged:
    """A table with each part of a case in a column. ``roles`` has those that its layout settles."""

    def __init__(self, table: Frame, chosen: str | None, placed: Collection[str]) -> None:
        self._table = table
        self._fields: dict[str, list[Any]] = {name: table[name].tolist() for name in table.columns}
        self._placed = set(map(column_key, placed))
        self.roles: dict[str, str] = {}
        self.read: list[str] = []
        """The columns that were read into others."""
        self.input_fields: list[str] = []
        self._unnest()
        if chosen is None:
            self._merge_inputs()
        inputs = [chosen] if chosen else by_name("input", [n for n, c in self._fields.items() if any(c)])
        for layout in LAYOUTS.values():
            column = self._column(layout.chat)
            if column and (not inputs or inputs == [column]) and self._lift(layout, column):
                break
        if chosen is None:
            self._join_alpaca()
        self.table = build_frame(self._fields, table.index, table.provenance.source, table.provenance.unit)

    def _column(self, path: str) -> str | None:
        return next((n for n in self._fields if column_key(n) == column_key(path.split(".")[0])), None)

    def _at(self, path: str) -> list[Any]:
        column, rest = self._column(path), path.partition(".")[2]
        if column is None:
            return [None] * len(self._table)
        return [dig(structured(cell), rest) if rest else cell for cell in self._fields[column]]

    def _unnest(self) -> None:
        fields = self._fields
        for name in list(fields):
            prefix = _NESTED.get(column_key(name))
            cells = [] if prefix is None else [structured(cell) or {} for cell in fields[name]]
            keys = list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell))
            if prefix is None or not keys or not all(isinstance(cell, dict) for cell in cells):
                continue
            if column_key(name) == "input" and not self._opens(name, keys):
                continue
            if prefix:
                del fields[name]
            for key in keys:
                values = [cell.get(key) for cell in cells]
                if fields.setdefault(prefix + key, values) != values:
                    fields[f"{name}.{key}"] = values
            self.read.append(name)
        for name in list(fields):
            if name.startswith("vars."):
                fields.setdefault(name.removeprefix("vars."), fields[name])
                self.read.append(name)

    def _opens(self, name: str, keys: list[str]) -> bool:
        """Whether the fields of an input object become columns. It is sent whole unless they replace it."""
        if "messages" in keys or "role" in keys:
            return False
        others = [key for key in keys if not any(named_like(role, key) for role in ("context", "history"))]
        if len(others) == 1 and named_like("input", others[0]) and any(map(self._column, _LANGFUSE)):
            del self._fields[name]
            return True
        self.input_fields = keys
        return bool(self._placed.intersection(map(column_key, keys)) - {"input"})

    def _merge_inputs(self) -> None:
        """A file may give some cases as a query and the others as messages."""
        names = [name for name in self._fields if named_like("input", name) and any(self._fields[name])]
        if len(names) < 2 or self._placed.issuperset(map(column_key, names)):
            return
        rows = [list(filter(filled, cells)) for cells in zip(*map(self._fields.get, names), strict=True)]
        if all(len(cells) == 1 for cells in rows):
            kept = max(by_name("input", names), key=lambda name: column_key(name) in self._placed)
            self._fields[kept] = [cells[0] for cells in rows]
            self.roles["input"] = kept
            self.read += names

    def _lift(self, layout: Layout, column: str) -> bool:
        places = [place(self._table, index) for index in self._table.index]
        chats = list(map(as_chat, self._at(layout.chat), places, strict=True))
        if not any(chats):
            return False
        systems, tools = self._system(layout.system), self._at(layout.tools)
        if any(tools) and layout.tools != "tools":
            self._fields["tools"] = tools
            self.read.append(layout.tools)
        cells = zip(systems, chats, self._fields[column], strict=True)
        self._fields[column] = [[*system, *chat] if chat else cell for system, chat, cell in cells]
        self.roles["input"] = column
        for path in layout.answers:
            answers = self._at(path)
            turns = [as_message(structured(cell)) for cell in answers]
            if any(turns) and (name := self._column(path)):
                self._fields[name] = [turn_text(t) if t else a for t, a in zip(turns, answers, strict=True)]
                self.roles["reference"] = name
                self.read.append(name)
                break
        return True

    def _system(self, path: str) -> list[list[dict[str, Any]]]:
        """Each row's system message, where it is kept beside the chat and no prompt places it."""
        if column_key(path) in self._placed:
            return [[]] * len(self._table)
        self.read.append(path)
        return [[{"role": "system", "content": cell}] if filled(cell) else [] for cell in self._at(path)]

    def _join_alpaca(self) -> None:
        instruction, given = self._column("instruction"), self._column("input")
        if not instruction or "instruction" in self._placed or "input" in self.roles:
            return
        if not given and not self._column("output"):
            return
        if not given and by_name("input", list(self._fields)) != [instruction]:
            return
        asked = [
            "\n".join(texts_of(list(p))) for p in zip(self._at("instruction"), self._at("input"), strict=True)
        ]
        self.roles["input"] = given or instruction
        self._fields[given or instruction] = [
            [*system, {"role": "user", "content": text}] if system else text
            for system, text in zip(self._system("system"), asked, strict=True)
        ]
        self.read.append(instruction)
        if output := self._column("output"):
            self.roles["reference"] = output


class PromptfooTests:
    """Variables that are shared, listed or kept in files become one row for each case.

    Files are looked for in ``folders``, and never outside them: their text goes to a provider.
    """

    def __init__(self, folders: list[Path]) -> None:
        self._folders = [folder.resolve() for folder in folders]

    def from_config(self, path: Path) -> Frame | None:
        """The tests of a configuration that does more than list them."""
        if path.suffix.lower() not in (".yaml", ".yml") and not path.name.startswith("promptfooconfig"):
            return None
        text, where = read_text(path), str(path)
        config = parse_yaml(text, where, keep_text=True) if _CONFIG.search(text) else None
        if not dig(config, "tests") and not dig(config, "scenarios.0.config"):
            return None
        (default,) = self._objects(dig(config, "defaultTest"), where) or [{}]
        layers = [[test] for test in self._tests(dig(config, "tests"), where)]
        for scenario in self._objects(dig(config, "scenarios"), where):
            tests = self._tests(scenario.get("tests"), where) or [{}]
            layers += map(list, product(self._objects(scenario.get("config"), where), tests))
        rows = []
        for parts in layers:
            row = {key: value for part in [default, *parts] for key, value in part.items()}
            shared = [found for part in [default, *parts] for found in self._objects(part.get("vars"), where)]
            rows.append(row | {"vars": shared} if shared else row)
        return from_records(rows, range(1, len(rows) + 1), where, "test")

    def _tests(self, given: Any, where: str) -> list[dict[str, Any]]:
        tests = []
        for item in given if isinstance(given, list) else filter(None, [given]):
            if isinstance(item, dict):
                tests.append(item)
                continue
            for path in self._paths(str(item), where):
                for _, row in read_table(path, ["vars"]).records():
                    own = {k: v for k, v in row.items() if k.startswith("__") or k == "assert"}
                    variables = {key: value for key, value in row.items() if key not in own}
                    tests.append(row if "vars" in row else own | {"vars": variables})
        return tests

    def _objects(self, given: Any, where: str) -> list[dict[str, Any]]:
        """An object, a list of them, or the files that hold them."""
        given = structured(given)
        if isinstance(given, list):
            return [found for item in given for found in self._objects(item, where)]
        if not given or isinstance(given, dict):
            return [given] if given else []
        held = [self._content(path) for path in self._paths(str(given), where)]
        if not all(isinstance(value, dict | list) for value in held):
            raise PromptlabError(f'{where}: "{given}" holds no variables. Write them as `name: value`.')
        return self._objects(held, where)

    def expanded(self, table: Frame, *, sheet: bool) -> Frame:
        """In a ``sheet`` each cell is a variable. Other tables have theirs under ``vars``."""
        nested = any(isinstance(structured(c), dict | list) or _is_file(c) for c in table.get("vars", []))
        if not nested and not (sheet and any(map(_is_relative, table.to_numpy().flat))):
            return table
        rows, numbers = [], []
        for index, row in table.records():
            where = place(table, index)
            parts = self._objects(row["vars"], where) if nested else [row]
            variables = {name: value for part in parts for name, value in part.items()}
            whole = not nested or dig(structured(row.get("options")), "disableVarExpansion")
            for case in self._combinations(variables, where, bool(whole)):
                rows.append(row | {"vars": _resolved(case)} if nested else case)
                numbers.append(index)
                if len(rows) > len(table) + _MOST_CASES:
                    raise PromptlabError(f"{where}: its lists make over {_MOST_CASES:,} cases. Shorten them.")
        return from_records(rows, numbers, table.provenance.source, table.provenance.unit)

    def _combinations(self, variables: dict[str, Any], where: str, whole: bool) -> Iterator[dict[str, Any]]:
        options = []
        for value in variables.values():
            listed = isinstance(value, list) and isinstance(dig(value, "0"), str) and not whole
            values: list[Any] = []
            for item in value if listed else [value]:
                values += map(self._content, self._paths(item, where)) if _is_file(item) else [item]
            options.append(values)
        return (dict(zip(variables, values, strict=True)) for values in product(*options))

    def _paths(self, name: str, where: str) -> list[Path]:
        pattern = name.removeprefix(_FILE)
        if pattern.split(":")[0].lower().endswith(_NEEDS_RUNNING):
            raise PromptlabError(f'{where}: "{name}" is code or media, which is not read. Save it as text.')
        for folder in self._folders:
            names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
            paths = [(folder / found).resolve() for found in names]
            if not all(map(self._may_read, paths)):
                raise PromptlabError(
                    f'{where}: "{name}" is hidden, or outside the folders of the cases and the experiment. '
                    "Copy it into one of them."
                )
            if paths:
                return paths
        raise PromptlabError(f'{where}: no file matches "{name}". Give its path from the file of cases.')

    def _may_read(self, path: Path) -> bool:
        ways = [Path(os.path.relpath(path, folder)).parts for folder in self._folders]
        return any(not any(part.startswith(".") for part in parts) for parts in ways)

    @staticmethod
    def _content(path: Path) -> Any:
        text = read_text(path)
        if path.suffix.lower() in (".yaml", ".yml"):
            return parse_yaml(text, str(path), keep_text=True)
        return structured(text) if path.suffix.lower() == ".json" else text.strip()


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FILE)


def _is_relative(value: Any) -> bool:
    """Any sheet may note a source as file:///…, but only promptfoo has addresses with no root."""
    return _is_file(value) and not value.startswith(f"{_FILE}/")


def _resolved(variables: dict[str, Any]) -> dict[str, Any]:
    """One variable may quote another."""

    def quoted(found: re.Match[str]) -> str:
        return as_text(variables.get(found[1], found[0]))

    return {
        k: re.sub(r"\{\{\s*(\w+)\s*\}\}", quoted, v) if isinstance(v, str) else v
        for k, v in variables.items()
    }
