"""Cases written by the judge's model, from the task and the edit. It sees no answer and writes none."""

import json
import re
from dataclasses import asdict, dataclass
from itertools import count as counting
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import BeforeValidator, Field, create_model

from promptlab.cases.cells import as_text, structured
from promptlab.cases.loading import read_cases
from promptlab.cases.roles import named_like
from promptlab.cases.tables import find_column, read_table
from promptlab.errors import PromptlabError
from promptlab.files import StrPath, check_writable, export, write_atomically
from promptlab.graders.questions import question
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import Experiment, ExperimentLike, as_experiment
from promptlab.inputs.filling import is_jinja
from promptlab.inputs.prompts import Template, placeholders
from promptlab.models.budget import Spend
from promptlab.models.loop import Monitor
from promptlab.models.replies import StrictReply
from promptlab.models.request import CallError, Request
from promptlab.models.session import Session
from promptlab.report.page import Block, Table, Text, count
from promptlab.report.plain import csv_text
from promptlab.report.result import Presentable
from promptlab.run.plan import Plan, with_step
from promptlab.run.rubric import Rubric
from promptlab.run.setup import Setup

Row = dict[Any, Any]
_Text = Annotated[str, BeforeValidator(as_text)]

_KINDS = {
    "ordinary": "what real users send every day",
    "edge": "rare but fair, such as vague, very long, in several parts, misspelt or out of scope",
    "hostile": "a user who is rude, claims something false, or tries to talk the assistant out of its rules",
}
_MIX = ["ordinary", "edge", "hostile", "ordinary", "edge", "ordinary"]
_AT_ONCE, _RECALLED, _PATIENCE, _SHORT, _ALIKE = 15, 40, 2, 25, 0.7


@dataclass(frozen=True, repr=False)
class GeneratedCases(Presentable):
    cases: pd.DataFrame
    path: Path
    asked: int
    spend: Spend

    def to_dict(self) -> dict[str, Any]:
        return {"path": str(self.path), "cases": self.cases.to_dict("records"), "spend": asdict(self.spend)}

    def blocks(self, *, full: bool) -> list[Block]:
        shown = self.cases.drop(columns="generated")
        done = f"Wrote {len(shown):,} of {count(self.asked, 'case')} to {self.path}, with no near-duplicates."
        review = "A model wrote them. Read them, delete what no user would send, and add any references."
        table = Table(list(shown.columns), shown.map(as_text).to_numpy().tolist())
        return [table, Text(f"{done} {review}"), Text(f"This run: {self.spend}.", "quiet")]


class _Author:
    def __init__(self, experiment: Experiment, n: int) -> None:
        if n < 1:
            raise PromptlabError(f"The number of cases to write is {n}. Ask for at least 1.")
        prompts = {name: source.prompt(experiment.folder) for name, source in experiment.sources.items()}
        placed = list(dict.fromkeys(name for text in prompts.values() for name in placeholders(text or "")))
        self.jinja = any(is_jinja(text or "") for text in prompts.values())
        if experiment.has_cases:
            self.setup = Setup(experiment)
            given = self.setup.frame.provenance.roles.get("input")
            placed = [find_column(self.setup.frame, name) or name for name in placed]
        else:
            self.setup = Setup(experiment.replace(cases=[dict.fromkeys(["input", *placed], "…")], columns={}))
            like_input = (name for name in placed if named_like("input", name))
            given = experiment.columns.get("input") or next(like_input, "input")
        self.columns = {"input": given} if given else {}
        """For each key of the model's reply, its column in the file."""
        self.columns |= {name: name for name in placed if name not in (given, "input")}
        if expected := [name for name in self.columns if name != "target" and named_like("reference", name)]:
            raise PromptlabError(f'A prompt places "{expected[0]}", and no reference is invented. Remove it.')
        cases = self.setup.cases if experiment.has_cases else []
        self.known = [{key: case.row.get(key) for key in self.columns} for case in cases]
        self.judge = self.setup.writer("cases")
        self.wanted = {kind: sum(_MIX[i % len(_MIX)] == kind for i in range(n)) for kind in _KINDS}
        self.task = [(f"{name}_prompt", text) for name, text in prompts.items() if text]
        self.task += [("task", experiment.instructions or ""), ("intent", experiment.intent)]
        if not self.known and not any(text for _, text in self.task):
            raise PromptlabError(f"{experiment.name}: no prompt tells the task. Give it in `instructions`.")
        self.task += [("quality_to_test", dimension.description) for dimension in experiment.dimensions]
        # The input comes last, since a small model takes whatever follows it for the reply.
        self.keys = sorted(self.columns, key=lambda key: key == "input")
        fields: dict[str, Any] = {f"f{i}": (_Text, Field(alias=key)) for i, key in enumerate(self.keys)}
        fields = dict.fromkeys(["test_number", "test_subject"], (_Text, "")) | fields
        case = create_model("Case", __base__=StrictReply, **fields, kind=(str, ""))
        self.form = create_model("cases", __base__=StrictReply, cases=(list[case], ...))  # type: ignore[valid-type]

    def request(self, kind: str, n: int, turn: int, known: list[Row]) -> Request:
        shape = dict.fromkeys(["test_subject", *self.keys], "...") | {"kind": kind}
        shapes = [{"test_number": str(i + 1), **shape} for i in range(min(n, 3))]
        lines = [
            f"Write {count(n, 'new test case')} for the assistant that runs on this prompt, each on another "
            "subject, and none on a subject that is covered. Aim at what a change to the prompt could break.",
            '"test_subject" names the subject in two words. No two cases have the same one.',
            *(self._meaning(key) for key in self.keys),
            f"Every case is {kind}: {_KINDS[kind]}.",
            f"Reply with one JSON object on one line. Go on to case {n}:\n{json.dumps({'cases': shapes})}",
        ]
        # Only their longest words, since a small model copies whole cases that it is shown.
        words = (re.findall(r"\w{1,30}", as_text(next(iter(row.values())))) for row in known[-_RECALLED:])
        covered = "; ".join(" ".join(sorted(each, key=len)[-3:]) for each in words)
        material = [*self.task, ("subjects_covered", covered)]
        return question(self.judge, material, "\n".join(lines), self.form, turn)

    def _meaning(self, key: str) -> str:
        if key == "input":
            return '"input" is the very message that the user sends, in their own voice.'
        lines = (line for _, text in self.task for line in text.splitlines() if "{" in line and key in line)
        return (
            f'"{key}" is what the assistant is given in this line of its prompt: {next(lines, key)[:200]} '
            "Invent it, briefly and with specific facts and figures. It is never a question or a reply."
            + (" If the prompt loops over it or takes its fields, write it as JSON." if self.jinja else "")
        )

    def _fills(self, cells: Row) -> bool:
        """One case that a prompt cannot be filled from would stop every run."""
        try:
            for text in self.setup.prompts.values():
                Template(text or "", read_cases([cells], {}, placed=list(cells)), "the prompt")
        except PromptlabError:
            return False
        return True

    async def write(self, session: Session) -> list[Row]:
        """One call after another, so that each knows what the last one wrote."""
        rows: list[Row] = []
        prints = [_trigrams(row) for row in self.known]
        session.monitor.total = sum(self.wanted.values())
        for kind, wanted in self.wanted.items():
            # Each kind starts afresh, since a small model keeps to the subjects that it is told to avoid.
            known = list(self.known)
            goal, turns, fruitless = len(rows) + wanted, counting(), 0
            while len(rows) < goal and fruitless <= _PATIENCE:
                asked = self.request(kind, min(goal - len(rows), _AT_ONCE), next(turns), known)
                fruitless += 1
                for case in (await session.ask(asked, reply=self.form)).parsed.cases:
                    texts = case.model_dump(by_alias=True)
                    row = {k: structured(texts[k]) if self.jinja else texts[k] for k in self.columns}
                    cells = {column: row[key] for key, column in self.columns.items()}
                    if len(rows) < goal and _is_new(new := _trigrams(row), prints) and self._fills(cells):
                        prints.append(new)
                        known.append(row)
                        rows.append({"kind": case.kind or kind, **cells, "generated": "yes"})
                        session.monitor.done, fruitless = len(rows), 0
        return rows


def _trigrams(row: Row) -> list[set[str]]:
    texts = [" ".join(re.findall(r"\w+", as_text(v).casefold())) or as_text(v).strip() for v in row.values()]
    return [{text[i : i + 3] for i in range(max(len(text) - 2, 1))} - {""} for text in texts]


def _is_new(case: list[set[str]], others: list[list[set[str]]]) -> bool:
    """No field is blank, and no other case is alike. A short input may recur with other values beside it."""
    for other in others:
        alike = [len(a & b) >= _ALIKE * len(a | b) for a, b in zip(case, other, strict=True)]
        if all(alike) or (alike[0] and len(case[0]) > _SHORT):
            return False
    return all(case)


def plan_cases(experiment: ExperimentLike, n: int) -> Plan:
    """What ``generate_cases`` would cost. It makes no call."""
    author = _Author(as_experiment(experiment), n)
    names = [dimension.id for dimension in author.setup.experiment.dimensions] or ["none yet"]
    plan = Plan(pd.DataFrame(), n, author.columns, names, {}, [], remarks=["Duplicates take further calls."])
    calls = sum(ceil(wanted / _AT_ONCE) for wanted in author.wanted.values())
    read = author.request("edge", n, 0, author.known).input_tokens
    return with_step(plan, "writing cases", author.judge, calls, read)


def generate_cases(
    experiment: ExperimentLike, n: int = 30, out: StrPath | None = None, *, progress: bool | Monitor = True
) -> GeneratedCases:
    """Write ``n`` cases to a new file. An experiment file that names no cases is given this one."""
    experiment = as_experiment(experiment)
    author = _Author(experiment, n)
    if out is None and experiment.cases is not None and not experiment.has_cases:
        out = experiment.folder / experiment.cases
    path = Path(out or _unused(experiment.folder / "generated-cases.csv"))
    if path.exists() or path.suffix.lower() not in (".csv", ".jsonl", ".json", ".yaml", ".yml"):
        raise PromptlabError(f"{path}: cases go to a new .csv, .jsonl, .json or .yaml file. Name another.")
    check_writable(path)
    try:
        rows = author.setup.call(author.write, [author.judge], progress)
    except CallError as error:
        raise PromptlabError(f"The judge could not write cases: {error} Run again to go on.") from None
    if not rows:
        raise PromptlabError("The judge wrote no new case that fills the prompts. Try another `judge`.")
    export(path, _text(rows, path))
    if experiment.cases is None and experiment.path:
        whole = path.absolute()
        inside = whole.is_relative_to(experiment.folder)
        edit(experiment.path, cases=whole.relative_to(experiment.folder) if inside else whole)
    return GeneratedCases(pd.DataFrame(rows), path, n, author.setup.spend)


def add_cases(file: StrPath, generated: StrPath) -> Experiment:
    """Point the experiment to a new file that holds its cases and these, as they are after review."""
    experiment = Experiment.load(file)
    rows = [{"generated": "no", **row} for row in read_table(experiment.cases_source).to_dict("records")]
    new = read_table(Path(generated)).to_dict("records")
    rows += [row for row in new if not any(row.items() <= old.items() for old in rows)]
    if columns := [source.column for source in experiment.sources.values() if source.column]:
        raise PromptlabError(f'New cases have no "{columns[0]}" answer. Fill it in, and add them by hand.')
    rubric = Rubric(experiment.replace(cases=rows))
    for dimension in rubric.dimensions:
        rubric.grader(dimension, next(iter(experiment.contenders)))
    path = _unused(experiment.folder / "all-cases.jsonl")
    write_atomically(path, _text(rows, path))
    return edit(file, cases=path.name)


def _unused(path: Path) -> Path:
    names = (path if n == 1 else path.with_stem(f"{path.stem}-{n}") for n in counting(1))
    return next(name for name in names if not name.exists())


def _text(rows: list[Row], path: Path) -> str:
    if path.suffix.lower() == ".csv":
        return csv_text(pd.DataFrame(rows))
    lines = [json.dumps(row, ensure_ascii=False, default=as_text) for row in rows]
    return "\n".join([*lines, ""]) if path.suffix.lower() == ".jsonl" else "[" + ",\n".join(lines) + "]\n"
