"""Measure how often the local scorer agrees with people.

    python benchmarks/local_scorer.py DATA [--fit]

DATA holds nq301/, evouna/ and truthfulqa/; docs/local-models.md gives their origin. Each line has
question_id, question, reference, optional further references, answer and people's verdict, equivalent.
NQ301 adds the verdicts bem and gpt4.
"""

import argparse
import hashlib
import itertools
import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from scipy.stats import binomtest

from promptlab.local import entailment, nli

Row = dict[str, Any]
Classified = tuple[entailment.Check, list[tuple[float, float, float]]]


def read(folder: Path, pattern: str) -> list[Row]:
    files = sorted(folder.glob(pattern))
    if not files:
        raise SystemExit(f"No {pattern} in {folder}. Pass the folder that holds the three data sets.")
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def held_out(row: Row) -> bool:
    # Answers to one question resemble each other, so they stay on one side of the split.
    return hashlib.sha256(row["question_id"].encode()).digest()[0] % 2 == 1


def check(row: Row) -> entailment.Check | None:
    references = [row["reference"], *row.get("references", [])]
    try:
        return entailment.equivalence(row["question"], references, row["answer"])
    except entailment.NotEnglish:
        return None


def scores(rows: Sequence[Row], known: dict[tuple[str, str], Any]) -> list[float | None]:
    checks = [check(row) for row in rows]
    new = [pair for each in checks if each for pair in each.pairs if pair not in known]
    known.update(zip(new, nli.classify(new), strict=True))
    return [each.score([known[pair] for pair in each.pairs]).value if each else None for each in checks]


def agreements(rows: Sequence[Row], values: Sequence[float | None]) -> list[bool]:
    # An unscored row counts against the scorer, so that refusing hard rows cannot help it.
    pairs = zip(rows, values, strict=True)
    return [value is not None and (value >= entailment.PASS) == row["equivalent"] for row, value in pairs]


def report(name: str, rows: Sequence[Row]) -> None:
    values = scores(rows, {})
    agreed = agreements(rows, values)
    interval = binomtest(sum(agreed), len(agreed)).proportion_ci(method="wilson")
    print(f"{name}: {len(rows)} rows, {values.count(None)} refused as not English")
    print(
        f"  agreement {statistics.mean(agreed):.1%} (95% interval {interval.low:.1%} to {interval.high:.1%})"
    )
    for label, word in [(True, "accepted"), (False, "rejected")]:
        group = [value or 0.0 for row, value in zip(rows, values, strict=True) if row["equivalent"] == label]
        passed = statistics.mean(value >= entailment.PASS for value in group) if group else 0
        print(
            f"  people {word} {len(group)}: {passed:.1%} pass, mean score {statistics.mean(group or [0]):.2f}"
        )
    for judge in [key for key in ("bem", "gpt4") if key in rows[0]]:
        theirs = [row[judge] == row["equivalent"] for row in rows]
        only_ours = sum(a and not b for a, b in zip(agreed, theirs, strict=True))
        only_theirs = sum(b and not a for a, b in zip(agreed, theirs, strict=True))
        print(
            f"  {judge} {statistics.mean(theirs):.1%}; right alone: local {only_ours}, {judge} {only_theirs}"
        )


def fit(rows: Sequence[Row]) -> None:
    known: dict[tuple[str, str], Any] = {}
    results = []
    # Below half, an evasive answer would pass on one word of the reference.
    for overlap, paraphrase in itertools.product([0.5, 0.65, 0.75, 1.0], [0.5, 0.6, 0.7, 0.8, 0.9, 0.95]):
        with mock.patch.multiple(entailment, OVERLAP=overlap, PARAPHRASE=paraphrase):
            results.append((statistics.mean(agreements(rows, scores(rows, known))), overlap, paraphrase))
    # A tie goes to the stricter setting.
    agreement, overlap, paraphrase = max(results)
    print(f"OVERLAP = {overlap}, PARAPHRASE = {paraphrase}: {agreement:.1%} of {len(rows)} calibration rows")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how often the local scorer agrees with people.")
    parser.add_argument("data", type=Path, help="the folder that holds nq301, evouna and truthfulqa")
    parser.add_argument("--fit", action="store_true", help="fit the constants on the calibration rows")
    parser.add_argument("--sample", type=int, default=600, help="how many EVOUNA rows to score")
    args = parser.parse_args()
    nq = read(args.data, "nq301/judged.jsonl")
    calibration = [row for row in nq if not held_out(row)]
    if args.fit:
        fit(calibration)
        return
    print(f"{nli.version()}, scorer {entailment.VERSION}, threshold {entailment.PASS}")
    report("nq301, calibration", calibration)
    report("nq301, held out", list(filter(held_out, nq)))
    evouna = read(args.data, "evouna/*.jsonl")
    unseen = list(filter(held_out, evouna))
    report("evouna, held out, seed 0", random.Random(0).sample(unseen, min(args.sample, len(unseen))))
    truthful = read(args.data, "truthfulqa/en.jsonl")
    report("truthfulqa/en, held out", list(filter(held_out, truthful)))
    spanish = read(args.data, "truthfulqa/es.jsonl")
    for name, rows in [("truthfulqa/es", spanish), ("all English rows", nq + evouna + truthful)]:
        print(f"{name}: {sum(check(row) is None for row in rows)} of {len(rows)} refused as not English")


if __name__ == "__main__":
    main()
