"""People's labels: tying imported ones to their answers, and collecting new ones blind."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import pandas as pd
from pydantic import BaseModel, ValidationError

from promptlab.cases.cells import Frame, as_name
from promptlab.cases.comparisons import load_labels
from promptlab.cases.text import read_text
from promptlab.errors import PromptlabError, check_known
from promptlab.files import StrPath, write_atomically, writing
from promptlab.run import store
from promptlab.stats.sampling import uniform_hash
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.labels import (
    MAX_NEW,
    VERSION,
    Label,
    check_labels,
    is_imported,
    labelling_order,
    preferred,
)

T = TypeVar("T")

_WINNERS = ("baseline", "candidate", "tie")


class _Meeting(BaseModel):
    """A line of the lock file: the run that some imported labels first met."""

    version: Literal[1] = 1
    labels: dict[str, str]
    """For each label, what it says of that run's answers."""
    cases: list[str]


def read_labels(path: Path) -> Frame | None:
    """The file's labels, if it exists. Call it before paying, so that a damaged file stops the run."""
    if not path.exists():
        return None
    _read_lock(path)
    return load_labels(path)


def with_labels(result: Comparison, path: StrPath, saved_runs: Sequence[Path] = ()) -> Comparison:
    """The result with the file's labels. ``saved_runs`` are the experiment's comparisons, oldest first.

    An imported label belongs to the answers that it first met. That is recorded beside the file, in
    NAME.lock, which can go into git; the file itself is never written.
    """
    path = Path(path)
    labels = read_labels(path)
    if labels is None:
        return result.with_labels(None)
    several = len(result.candidates) > 1
    if not several:
        check_labels(labels, (result.baseline, result.candidate))
    imported = [label for label in labels.to_dict("records") if is_imported(label)]
    if not imported:
        return result.with_labels(labels)
    meetings = _read_lock(path)
    # With several candidates, nothing says which one a new label is for.
    if not several and (new := list(_first_meetings(imported, meetings, result, saved_runs))):
        meetings += new
        try:
            write_atomically(_lock_path(path), "".join(f"{m.model_dump_json()}\n" for m in meetings))
        except PromptlabError as error:
            # A paid run must still be saved, and then holds the same record.
            result.about.notes.append(str(error))

    _mark(labels, meetings, set(_case_ids(result)))
    if several:
        # A winner may be the name of a side that the other candidates' comparisons do not have.
        labels.loc[~labels["winner"].str.casefold().isin(_WINNERS), "first_met"] = None
    return result.with_labels(labels)


def _mark(labels: Frame, meetings: list[_Meeting], cases: set[str]) -> None:
    """Add what each label said of the answers that it first met, and whether the cases have outgrown it."""
    names = [_identity(label) for label in labels.to_dict("records")]
    unlabelled = cases - set(labels["id"])
    first_met: dict[str, str] = {}
    outgrown: dict[str, bool] = {}
    for meeting in reversed(meetings):
        first_met |= meeting.labels
        too_new = len(unlabelled - set(meeting.cases)) > MAX_NEW * len(cases)
        outgrown |= dict.fromkeys(meeting.labels, too_new)
    for column, values in (("first_met", first_met), ("outgrown", outgrown)):
        labels[column] = pd.Series([values.get(name) for name in names], labels.index, dtype=object)


def _first_meetings(
    labels: Sequence[Label], known: list[_Meeting], result: Comparison, saved_runs: Sequence[Path]
) -> Iterator[_Meeting]:
    """The earliest saved run that held each new label; failing that, the newest answers."""
    waiting = {_identity(label): label for label in labels if label["id"] in result.answer_hashes}
    for meeting in known:
        waiting = {name: label for name, label in waiting.items() if name not in meeting.labels}
    newest = result
    for run in _comparisons(saved_runs if waiting else ()):
        held = [] if run.labels is None else run.labels.to_dict("records")
        meeting = _meet([label for label in held if is_imported(label) and _identity(label) in waiting], run)
        if meeting.labels:
            yield meeting
            waiting = {name: label for name, label in waiting.items() if name not in meeting.labels}
        # Looking back at an old attempt must not tie today's labels to it.
        if result.path and run.about.time > newest.about.time:
            newest = run
    meeting = _meet(list(waiting.values()), newest)
    if meeting.labels:
        yield meeting


def _comparisons(paths: Sequence[Path]) -> Iterator[Comparison]:
    for path in paths:
        try:
            run = Comparison.opened(store.read(path))
        except PromptlabError:
            continue  # A damaged run must not block new ones.
        if len(run.candidates) <= 1:
            yield run


def _meet(labels: list[Label], run: Comparison) -> _Meeting:
    names = (run.baseline, run.candidate)
    said = {
        _identity(label): label.get("first_met") or preferred(label, run.answer_hashes[label["id"]], names)
        for label in labels
        if label["id"] in run.answer_hashes
    }
    return _Meeting(labels=said, cases=_case_ids(run))


def _identity(label: Label) -> str:
    # Not its place in the file, its dimension or its other columns: tidying those makes no new label.
    parts = [label["id"], label["winner"].casefold(), as_name(label.get("round"))]
    return " | ".join(filter(None, parts))


def _case_ids(run: Comparison) -> list[str]:
    table = run.scores if run.cases is None else run.cases
    return list(table["id"].unique())


def _lock_path(labels: Path) -> Path:
    return labels.with_name(f"{labels.name}.lock")


def _read_lock(labels: Path) -> list[_Meeting]:
    path = _lock_path(labels)
    if not path.exists():
        return []
    try:
        return [_Meeting.model_validate_json(line) for line in read_text(path).split("\n") if line.strip()]
    except ValidationError as error:
        if any(problem["loc"] == ("version",) for problem in error.errors()):
            raise PromptlabError(f"{path} was saved by a newer promptlab. Upgrade promptlab.") from None
        raise PromptlabError(
            f"{path}: the record of the answers behind {labels.name} is damaged. Restore it from git."
        ) from None


@dataclass(frozen=True)
class BlindPair:
    """A case to label. Nothing in it tells which side is which, or what the judge said."""

    id: str
    left: str
    right: str
    choice: str | None = None
    """What its label says now: "left", "right" or "tie"."""


class LabelBook:
    """The labels file beside a result. ``result`` always has the file's current labels."""

    def __init__(self, result: Comparison, path: StrPath) -> None:
        self._path = Path(path)
        self._added: list[tuple[str, str]] = []
        self._read: list[str] | None = None
        if result.outputs is None:
            raise PromptlabError(
                "Labelling needs the answers. Give analyze() cases with a column for each side."
            )
        if self._path.suffix.lower() not in (".jsonl", ".ndjson"):
            raise PromptlabError(
                f"{path}: new labels are saved as JSON Lines. Name a .jsonl file in `labels`."
            )
        self.result = result
        self._reload()

    def upcoming(self, dimension: str) -> BlindPair | None:
        """The first case in the random order that has no label for its present answers."""
        case = next((case for case in self.order(dimension) if not self.has_label(dimension, case)), None)
        return None if case is None else self.pair(dimension, case)

    def order(self, dimension: str) -> list[str]:
        """The judged cases, in the random order in which they are labelled."""
        check_known("dimension", dimension, self.result.by_dimension)
        outcomes = self.result.by_dimension[dimension]
        return labelling_order(dimension, outcomes["id"][outcomes["outcome"] != "missing"].tolist())

    def has_label(self, dimension: str, case: str) -> bool:
        return (dimension, case) in self.result.matched_labels.drawn

    def pair(self, dimension: str, case: str) -> BlindPair:
        # Skipping it would leave a gap in the random sample, after which no label counts.
        self._check_answered(case)
        result, sides = self.result, self._sides(dimension, case)
        variants = {"baseline": result.baseline, "candidate": result.candidate}
        left, right = (result.browser.answer(case, variants[side]) for side in sides)
        said = result.matched_labels.drawn.get((dimension, case))
        choice = said
        if said in ("win", "loss"):
            choice = "left" if (said == "win") == (sides[0] == "candidate") else "right"
        return BlindPair(case, left, right, choice)

    def choose(self, dimension: str, pair: BlindPair, choice: str) -> None:
        """Record "left", "right" or "tie" for a pair. It replaces only the label that the pair shows."""
        left, right = self._sides(dimension, pair.id)
        winners = {"left": left, "right": right, "tie": "tie"}
        check_known("choice", choice, winners)
        self._reload()
        if self.pair(dimension, pair.id).choice != pair.choice:
            raise PromptlabError(f'Case "{pair.id}" was labelled elsewhere meanwhile, and that label stands.')
        self.add(dimension, pair.id, winners[choice], random=True)

    def add(self, dimension: str, case: str, winner: str, *, random: bool = False) -> None:
        """Record "baseline", "candidate" or "tie". Only a label drawn at random corrects a verdict."""
        # A bad line in the file would stop every later run.
        check_known("dimension", dimension, self.result.by_dimension)
        check_known("winner", winner, _WINNERS)
        self._check_answered(case)
        hashes = dict(zip(("baseline_hash", "candidate_hash"), self.result.answer_hashes[case], strict=True))
        label = {
            "id": case,
            "dimension": dimension,
            "winner": winner,
            **hashes,
            "random": random,
            "version": VERSION,
        }
        line = json.dumps(label)
        self._append(line)
        self._reload()
        self._added.append((dimension, line))

    @property
    def can_undo(self) -> bool:
        return bool(self._added)

    def added(self, dimension: str | None = None) -> list[tuple[str, str]]:
        """The dimension and the line of each label that was added through this book, oldest first."""
        return [entry for entry in self._added if dimension in (None, entry[0])]

    def undo(self, dimension: str | None = None) -> None:
        """Take back the last label that was added through this book, on one dimension or on any."""
        if not (added := self.added(dimension)):
            return
        _, line = added[-1]
        write_atomically(self._path, _joined(_without_last(self._lines(), line)))
        self._reload()
        self._added = _without_last(self._added, added[-1])

    def _check_answered(self, case: str) -> None:
        if case not in self.result.answer_hashes:
            raise PromptlabError(
                f'Case "{case}" does not have two answers to choose between. Add them to the cases.'
            )

    def _sides(self, dimension: str, case: str) -> tuple[str, str]:
        swapped = uniform_hash(case, f"side {dimension} {self.result.answer_hashes[case]}") < 0.5
        return ("candidate", "baseline") if swapped else ("baseline", "candidate")

    def _lines(self) -> list[str]:
        # Read afresh each time, since another notebook or a merge may have added labels.
        return [line for line in read_text(self._path).split("\n") if line] if self._path.exists() else []

    def _append(self, line: str) -> None:
        """Unlike writing the file anew, this loses no label that another notebook saves meanwhile."""
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            before = self._path.read_bytes()
            # Another program may have left it in UTF-16, or with its last line open.
            if before and (not before.endswith(b"\n") or b"\0" in before):
                write_atomically(self._path, _joined(self._lines()))
            with self._path.open("ab") as file:
                file.write(f"{line}\n".encode())

    def _reload(self) -> None:
        if (lines := self._lines()) != self._read and self._path.exists():
            self.result = with_labels(self.result, self._path)
            self._read = lines


def _joined(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _without_last(items: list[T], unwanted: T) -> list[T]:
    backwards = items[::-1]
    if unwanted in backwards:
        backwards.remove(unwanted)
    return backwards[::-1]
