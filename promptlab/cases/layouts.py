"""Where other tools keep the parts of a case, and moving those parts into columns."""

from collections.abc import Collection
from typing import Any, NamedTuple

from promptlab.cases.cells import Frame, build_frame, column_key, dig, filled, structured, texts_of
from promptlab.cases.chats import as_chat, as_message, turn_text
from promptlab.cases.roles import by_name, named_like
from promptlab.cases.tables import place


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
        chats = list(map(as_chat, self._at(layout.chat), places))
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
