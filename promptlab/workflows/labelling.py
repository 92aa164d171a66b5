"""People's labels: tying imported ones to their answers, and collecting new ones blind."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pandas as pd
from pydantic import BaseModel, ValidationError

from promptlab.cases.cells import Frame, as_name
from promptlab.cases.comparisons import load_labels
from promptlab.cases.text import read_text
from promptlab.errors import PromptlabError, check_known
from promptlab.files import StrPath, write_atomically, writing
from promptlab.run import store
from promptlab.stats.stopping import uniform_hash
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

_WINNERS = ("baseline", "candidate", "tie")


class _Meeting(BaseModel):
    """A line of the lock file: the run that some imported labels first met."""

    version: Literal[1] = 1
    labels: dict[str, str]
    """For each label, what it says of that run's answers."""
    cases: list[str]


def read_labels(path: Path, baseline: str, candidates: Sequence[str]) -> Frame | None:
    """The file's labels, if it exists. Call it before paying, so that a damaged file stops the run."""
    if not path.exists():
        return None
    _read_lock(path)
    labels = load_labels(path)
    if len(candidates) == 1:
        check_labels(labels, (baseline, candidates[0]))
    return labels


def with_labels(result: Comparison, path: Path, saved_runs: Sequence[Path] = ()) -> Comparison:
    """The result with the file's labels. If they say something new, it is decided again.

    An imported label belongs to the answers that it first met, perhaps in one of ``saved_runs``. That is
    recorded beside the file, in NAME.lock, which can go into git; the file itself is never written.
    """
    labels = read_labels(path, result.baseline, result.candidates or [result.candidate])
    if labels is not None and (imported := _imported(labels)):
        meetings, several = _read_lock(path), len(result.candidates) > 1
        # With several candidates, nothing says which one a new label is for.
        if not several and (new := _first_meetings(imported, meetings, result, saved_runs)):
            meetings += new
            try:
                write_atomically(_lock_path(path), _joined(m.model_dump_json() for m in meetings))
            except PromptlabError as error:
                # A paid run must still be saved, and then holds the same record.
                result.about.notes.append(str(error))
        _mark(labels, meetings, set(_case_ids(result)))
        if several:
            # A winner may be the name of a side that the other candidates' comparisons do not have.
            labels.loc[~labels["winner"].str.casefold().isin(_WINNERS), "first_met"] = None
    changed = replace(result, labels=labels)
    same = changed.matched_labels.sample == result.matched_labels.sample
    return changed if same else replace(changed, recorded={})


def _imported(labels: Frame | None) -> dict[str, Label]:
    rows = [] if labels is None else labels.to_dict("records")
    return {_identity(label): label for label in rows if is_imported(label)}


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
    imported: dict[str, Label], known: list[_Meeting], result: Comparison, saved_runs: Sequence[Path]
) -> list[_Meeting]:
    """The earliest saved run that held each new label; failing that, the newest answers."""
    waiting = {name for name, label in imported.items() if label["id"] in result.answer_hashes}
    waiting.difference_update(*(meeting.labels for meeting in known))
    meetings, newest = [], result
    for run in _comparisons(saved_runs if waiting else ()):
        meetings.append(_meet(_imported(run.labels), waiting, run))
        waiting.difference_update(meetings[-1].labels)
        # Looking back at an old attempt must not tie today's labels to it.
        if result.path and run.about.time > newest.about.time:
            newest = run
    return [meeting for meeting in [*meetings, _meet(imported, waiting, newest)] if meeting.labels]


def _comparisons(paths: Sequence[Path]) -> Iterator[Comparison]:
    for path in paths:
        try:
            run = Comparison.opened(store.read(path))
        except PromptlabError:
            continue  # A damaged run must not block new ones.
        if len(run.candidates) <= 1:
            yield run


def _meet(labels: dict[str, Label], waiting: set[str], run: Comparison) -> _Meeting:
    sides = (run.baseline, run.candidate)
    said = {
        name: label.get("first_met") or preferred(label, run.answer_hashes[label["id"]], sides)
        for name, label in labels.items()
        if name in waiting and label["id"] in run.answer_hashes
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
        self._added: dict[str, list[str]] = defaultdict(list)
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
        label: dict[str, object] = {"id": case, "dimension": dimension, "winner": winner}
        label["baseline_hash"], label["candidate_hash"] = self.result.answer_hashes[case]
        line = json.dumps(label | {"random": random, "version": VERSION})
        self._append(line)
        self._reload()
        self._added[dimension].append(line)

    def added(self, dimension: str) -> list[str]:
        """The lines that were added through this book, oldest first."""
        return self._added[dimension]

    def undo(self, dimension: str) -> None:
        """Take back the last of those."""
        if not (added := self._added[dimension]):
            return
        backwards = self._lines()[::-1]
        if added[-1] in backwards:
            backwards.remove(added[-1])
        write_atomically(self._path, _joined(reversed(backwards)))
        self._reload()
        added.pop()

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


def _joined(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
