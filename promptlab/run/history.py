"""An experiment's saved runs, oldest first."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.errors import PromptlabError
from promptlab.files import digest, state_folder
from promptlab.inputs.experiment import BASELINE, CANDIDATE, Experiment, ExperimentLike, as_experiment
from promptlab.models.budget import Spend
from promptlab.report.page import Badge, Block, Table, Text, count, percent
from promptlab.report.result import Presentable
from promptlab.run import store
from promptlab.run.record import RunInfo
from promptlab.suggest.diff import split_edits


@dataclass(frozen=True)
class Attempt:
    """One saved run, as its header tells it."""

    number: int
    path: Path
    kind: str
    about: RunInfo
    result: dict[str, Any]
    content: str = ""

    @property
    def prompts(self) -> tuple[str | None, str | None]:
        """The baseline's and the candidate's."""
        return self.about.prompts.get(BASELINE), self.about.prompts.get(self.candidate)

    @property
    def candidate(self) -> str:
        return str(self.result.get("candidate", CANDIDATE))

    @property
    def findings(self) -> str:
        if self.kind == "gate":
            figures = {"mean": self.result["mean"], "KS": self.result["ks"]}
            return ", ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
        if self.kind == "scoring":
            rates = {name: e.get("pass_rate") for name, e in self.result["by_dimension"].items()}
            return "; ".join(f"{name} {percent(rate)}" for name, rate in rates.items() if rate is not None)
        found = []
        for name, entry in self.result["by_dimension"].items():
            preference = "" if entry["preference"] is None else f" ({percent(entry['preference'])})"
            found.append(f"{name} {entry['verdict'].lower()}{preference}")
        return "; ".join(found)

    @property
    def models(self) -> str:
        """The baseline's and the candidate's, or the one that they share."""
        sides = [side for side in (BASELINE, self.candidate) if side in self.about.models]
        return " → ".join(dict.fromkeys(self.about.models[side]["name"] for side in sides))

    @property
    def change(self) -> str:
        old, new = self.prompts
        if old is None or new is None:
            return self.about.sources.get(self.candidate, "")
        edits = " · ".join(edit.text for edit in split_edits(old, new)) or "none"
        return edits if len(edits) <= 160 else f"{edits[:160]}…"


class History(Presentable):
    """``history[3]`` is the third attempt, and ``history[-1]`` the latest that is no round of a search."""

    title = "History"

    def __init__(self, attempts: list[Attempt], unreadable: Sequence[Path] = ()) -> None:
        self.attempts, self.unreadable = attempts, unreadable

    def __len__(self) -> int:
        return len(self.attempts)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self.attempts)

    def __getitem__(self, number: int) -> Attempt:
        found = [attempt for attempt in self.attempts if number > 0 or attempt.kind != "search"]
        if not 0 < abs(number) <= len(found):
            raise PromptlabError(
                f"There is no attempt {number}. The history has {len(found)}, counted from 1."
            )
        return found[number - (number > 0)]

    @property
    def summary(self) -> pd.DataFrame:
        rows = [
            (
                a.number,
                a.about.time,
                a.result["decision"],
                a.findings,
                a.change,
                a.about.part,
                a.about.spend["calls"],
            )
            for a in self.attempts
        ]
        frame = Frame(rows, columns=["attempt", "time", "decision", "findings", "change", "cases", "calls"])
        paths = pd.Series([attempt.path for attempt in self.attempts], dtype=object)
        return frame.assign(models=[attempt.models for attempt in self.attempts], path=paths)

    def blocks(self, *, full: bool) -> list[Block]:
        header = ["Run", "Decision", "Change", "Models", "Findings", "Cost", "Time"]
        rows = [_row(attempt) for attempt in reversed(self.attempts)]
        blocks: list[Block] = [Table(header, rows) if rows else Text("There is no run yet.", "quiet")]
        if self.unreadable:
            lost = f"Left out, as damaged or saved by a newer promptlab: {count(len(self.unreadable), 'run')}"
            blocks.append(Text(f"{lost}, such as {self.unreadable[-1]}.", "warning"))
        return blocks


def _row(attempt: Attempt) -> list[str | Badge]:
    about = attempt.about
    findings = attempt.findings + (f" ({about.part} cases)" if about.part != "all" else "")
    decision, cost = Badge(attempt.result["decision"]), str(Spend(**about.spend))
    return [str(attempt.number), decision, attempt.change, attempt.models or "–", findings, cost, about.when]


def history(experiment: ExperimentLike) -> History:
    """Every saved run of the experiment, with its change, its verdicts and its cost."""
    attempts: list[Attempt] = []
    unreadable = []
    for path in sorted(_folder(as_experiment(experiment)).glob("*.jsonl")):
        try:
            attempts.append(_attempt(path, len(attempts) + 1))
        except (OSError, *store.DAMAGE):
            unreadable.append(path)
    return History(attempts, unreadable)


def _attempt(path: Path, number: int) -> Attempt:
    with path.open("rb") as file:
        header = json.loads(file.readline())
    if header["version"] > store.VERSION or "decision" not in header["result"]:
        raise ValueError("it is from a newer release")
    kind, about = header["format"].removeprefix("promptlab-"), RunInfo.read(header["about"])
    return Attempt(number, path, kind, about, header["result"], header.get("content", ""))


def save_attempt(experiment: Experiment, saved: store.Saved) -> Path | None:
    """Add a run to the history. If that fails, the run says so in a note, and its result is not lost."""
    run, attempts = saved.run, history(experiment).attempts
    assert run.outputs is not None
    found = [
        run.scores["value"].tolist(),
        run.outputs["text"].tolist(),
        saved.settings,
        saved.result["decision"],
    ]
    content = digest([run.about.fingerprint, run.about.code, run.about.part, saved.content, *found])
    # Running a notebook again is no new attempt, but every look at the held-back cases counts.
    free = not run.about.spend["calls"] and run.about.part != "held-back"
    repeated = attempts[-1].path if attempts and attempts[-1].content == content and free else None
    if repeated:
        with suppress(PromptlabError):
            store.read(repeated)
            return repeated
    try:
        return store.write(replace(saved, content=content), repeated or run_path(experiment, run.about))
    except PromptlabError as error:
        run.about.notes.append(f"This run is not saved. {error}")
        return None


def run_path(experiment: Experiment, about: RunInfo) -> Path:
    state_folder(experiment.folder)
    return _folder(experiment) / f"{re.sub('[-:.]', '', about.time[:26])}.jsonl"


def _folder(experiment: Experiment) -> Path:
    return experiment.folder / ".promptlab" / "runs" / Path(experiment.name).stem
