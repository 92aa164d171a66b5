"""10,000 cases graded and reported with `label` and a 20-field `fields`, against `contains` alone."""

import json
import random
import tempfile
import time
from contextlib import chdir

import promptlab as pl

LABELS = ["billing", "shipping", "account", "bug", "fraud"]
CONTAINS = [{"id": "team", "rule": {"contains": "{{team}}"}}]
LABEL = [{"id": "team", "rule": {"label": "{{team}}"}}]
FIELDS = [{"id": "record", "rule": {"fields": "{{record}}"}}]


def make_cases(n, answer):
    """Each side gets about one label in ten wrong, and one field in a hundred."""
    rng = random.Random(0)
    cases = []
    for i in range(n):
        case = {"id": i, "input": f"Ticket {i}", "team": rng.choice(LABELS)}
        case["record"] = {f"f{k}": rng.random() if k % 2 else f"text {i} {k}" for k in range(20)}
        for side in ("old", "new"):
            label = case["team"] if rng.random() < 0.9 else rng.choice(LABELS)
            record = {key: value if rng.random() < 0.99 else 0 for key, value in case["record"].items()}
            case[side] = label if answer == "label" else json.dumps(record)
        cases.append(case)
    return cases


def seconds(cases, dimensions):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        started = time.process_time()
        experiment = pl.Experiment(
            cases=cases, baseline={"column": "old"}, candidate={"column": "new"}, dimensions=dimensions
        )
        pl.compare(experiment, progress=False).to_html("report.html")
        return time.process_time() - started


def main():
    seconds(make_cases(20, "label"), LABEL)  # Imports are no part of it.
    # An answer is a label or an object. With both rules on objects, every label is wrong.
    for answer, runs in (("label", [LABEL]), ("object", [FIELDS, LABEL + FIELDS])):
        cases = make_cases(10_000, answer)
        plain = seconds(cases, CONTAINS)
        print(f"{answer} answers, contains: {plain:.1f} s of CPU")
        for dimensions in runs:
            taken = seconds(cases, dimensions)
            names = " and ".join(name for dimension in dimensions for name in dimension["rule"])
            print(f"{answer} answers, {names}: {taken:.1f} s, {taken / plain:.2f} times as long")


if __name__ == "__main__":
    main()
