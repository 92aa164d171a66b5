"""Collecting people's labels: blind, in a random order, and saved one by one."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from promptlab.errors import PromptlabError, check_known
from promptlab.files import StrPath, write_atomically
from promptlab.inputs.comparisons import load_labels
from promptlab.inputs.text import read_text
from promptlab.results.comparison import Comparison
from promptlab.results.labels import VERSION, labelling_order
from promptlab.stats.sampling import lot


@dataclass(frozen=True)
class BlindPair:
    """A case to label. Nothing in it tells which side is which, or what the judge said."""

    id: str
    left: str
    right: str


class LabelBook:
    """The labels file beside a result. ``result`` always has the file's current labels."""

    def __init__(self, result: Comparison, path: StrPath) -> None:
        self._path, self._added = Path(path), list[str]()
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
        result = self.result
        check_known("dimension", dimension, result.by_dimension)
        outcomes, done = result.by_dimension[dimension], result.matched_labels.drawn
        order = labelling_order(dimension, outcomes["id"][outcomes["outcome"] != "missing"])
        case = next((case for case in order if (dimension, case) not in done), None)
        if case is None:
            return None
        # Skipping it would leave a gap in the random sample, after which no label counts.
        self._check_answered(case)
        variants = {"baseline": result.baseline, "candidate": result.candidate}
        left, right = (result.answers(variants[side])[case] for side in self._sides(dimension, case))
        return BlindPair(case, left, right)

    def choose(self, dimension: str, pair: BlindPair, choice: str) -> None:
        """Record "left", "right" or "tie" for a pair from ``upcoming``."""
        left, right = self._sides(dimension, pair.id)
        winners = {"left": left, "right": right, "tie": "tie"}
        check_known("choice", choice, winners)
        self.add(dimension, pair.id, winners[choice], random=True)

    def add(self, dimension: str, case: str, winner: str, *, random: bool = False) -> None:
        """Record "baseline", "candidate" or "tie". Only a label drawn at random corrects a verdict."""
        # A bad line in the file would stop every later run.
        check_known("dimension", dimension, self.result.by_dimension)
        check_known("winner", winner, ("baseline", "candidate", "tie"))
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
        line = json.dumps(label, ensure_ascii=False)
        self._write([*self._lines(), line])
        self._added.append(line)

    @property
    def can_undo(self) -> bool:
        return bool(self._added)

    def undo(self) -> None:
        """Take back the last label that was added through this book, if there is one."""
        if not self._added:
            return
        lines, last = self._lines(), self._added[-1]
        if last in lines:
            del lines[len(lines) - 1 - lines[::-1].index(last)]
        self._write(lines)
        self._added.pop()

    def _check_answered(self, case: str) -> None:
        if case not in self.result.answer_hashes:
            raise PromptlabError(
                f'Case "{case}" does not have two answers to choose between. Add them to the cases.'
            )

    def _sides(self, dimension: str, case: str) -> tuple[str, str]:
        swapped = lot(case, f"side {dimension} {self.result.answer_hashes[case]}") < 0.5
        return ("candidate", "baseline") if swapped else ("baseline", "candidate")

    def _lines(self) -> list[str]:
        # Read afresh each time, since another notebook or a merge may have added labels.
        return [line for line in read_text(self._path).split("\n") if line] if self._path.exists() else []

    def _write(self, lines: list[str]) -> None:
        write_atomically(self._path, "".join(f"{line}\n" for line in lines))
        self._reload()

    def _reload(self) -> None:
        if self._path.exists():
            self.result = replace(self.result, labels=load_labels(self._path))
