"""How long the failure browser and the report take on 5,000 cases and five dimensions."""

import tempfile
import time
from pathlib import Path

import numpy as np

import promptlab as pl
from promptlab.widgets import Explorer


def timed(label, action):
    started = time.perf_counter()
    value = action()
    print(f"{label:<32}{time.perf_counter() - started:6.2f} s")
    return value


def main():
    rng = np.random.default_rng(0)
    filler = "An answer of an ordinary length, with a few sentences in it. " * 8
    cases = [
        {
            "id": i,
            "input": f"Question {i}",
            "topic": f"topic {i % 8}",
            "baseline": filler,
            "candidate": f"{i} {filler}",
        }
        for i in range(5000)
    ]
    rows = [
        {"id": i, "dimension": f"d{d}", "model_a": a, "model_b": b, "score": score, "reason": filler[:120]}
        for i in range(5000)
        for d, won in enumerate(rng.choice([0.0, 0.5, 1.0], 5))
        for a, b, score in (("candidate", "baseline", won), ("baseline", "candidate", 1 - won))
    ]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        timed("analyse, and write the report", lambda: pl.analyze(rows, cases=cases).to_html(report))
        print(f"{'its size':<32}{report.stat().st_size / 1e6:6.1f} MB")
    explorer = timed("analyse, and open the widgets", lambda: Explorer(pl.analyze(rows, cases=cases)))
    browser = explorer.failures
    changes = [
        ("filter by dimension", browser.dimension, "d3"),
        ("filter by outcome", browser.outcome, "all"),
        ("choose a column", browser.column, "topic"),
        ("filter by its value", browser.value, "topic 3"),
        ("search", browser.search, "question 49"),
        ("slice", explorer.table.column, "topic"),
    ]
    for label, field, value in changes:
        timed(label, lambda field=field, value=value: setattr(field.widget, "value", value))
    timed("next case", browser.pager.controls.children[1].click)


if __name__ == "__main__":
    main()
