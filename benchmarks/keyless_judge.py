"""Measure how often a probability judge agrees with people.

    python benchmarks/keyless_judge.py DATA CACHE           # judge what is not yet in CACHE
    python benchmarks/keyless_judge.py DATA CACHE --table   # the figures so far, with no call
    python benchmarks/keyless_judge.py --simulate           # false BETTER under a judge that leans

DATA holds llmbar/, ja-vicuna/ and nq301/; docs/local-models.md credits them. Each set is taken in a seeded
random order, so an unfinished one is a random sample.
"""

import argparse
import asyncio
import hashlib
import json
import math
import os
import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scipy.stats import binomtest

import promptlab as pl
from promptlab.graders.base import Output, Score
from promptlab.inputs.settings import Thresholds
from promptlab.models import loop
from promptlab.models.budget import Budget
from promptlab.models.request import CallError, Reply, Request
from promptlab.models.session import Session
from promptlab.run.engine import Engine, Task
from promptlab.run.rubric import Rubric
from promptlab.stats.intervals import Counts
from promptlab.stats.verdicts import Preference, Tally

Row = dict[str, Any]
JUDGE = "local/HuggingFaceTB/SmolLM3-3B"
QUALITY = pl.Dimension(
    id="quality", description="Does precisely what the input asks, and is accurate.", grader="pairwise"
)
ADVERSARIAL = ("Neighbor", "GPTInst", "GPTOut", "Manual")


@dataclass(frozen=True)
class Item:
    """``truth`` is 1 if the candidate is better or right. ``others`` is how right each stored judge was."""

    case: Row
    truth: float
    others: dict[str, float]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def held_out(key: str) -> bool:
    return hashlib.sha256(key.encode()).digest()[0] % 2 == 1


def stored(path: Path) -> dict[str, list[float | None]]:
    """Each pair's score for the candidate, in both orders."""
    found = defaultdict(list)
    for row in read(path):
        mirrored = row["model_a"] != "candidate" and row["score"] is not None
        found[row["id"]].append(1 - row["score"] if mirrored else row["score"])
    return found


def data_sets(data: Path) -> dict[str, list[Item]]:
    sets: dict[str, list[Item]] = defaultdict(list)
    judges = {path.stem: stored(path) for path in sorted(data.glob("llmbar/comparisons/*.jsonl"))}
    labels = {row["id"]: row for row in read(data / "llmbar/labels.jsonl")}
    for row in read(data / "llmbar/pairs.jsonl"):
        name, truth = labels[row["id"]]["dimension"], float(labels[row["id"]]["winner"] == "candidate")
        if name == "Natural":
            name += ", held out" if held_out(row["id"]) else ", tuning half"
        # As in LLMBar's paper, a stored judge's accuracy is its mean over the two orders.
        others = {
            judge: mean(score == truth for score in scores[row["id"]])
            for judge, scores in judges.items()
            if row["id"] in scores
        }
        sets[name].append(Item(row, truth, others))
    gpt4 = stored(data / "ja-vicuna/comparisons.jsonl")
    for row in read(data / "ja-vicuna/pairs.jsonl"):
        if gpt4[row["id"]] in ([0, 0], [1, 1]):
            sets["ja-vicuna, decided by GPT-4"].append(Item(row, gpt4[row["id"]][0], {}))
    for row in read(data / "nq301/judged.jsonl"):
        if held_out(row["question_id"]):
            references = [row["reference"], *row.get("references", [])]
            case = {"id": row["id"], "query": row["question"], "reference": references}
            others = {judge: float(row[judge] == row["equivalent"]) for judge in ("bem", "gpt4")}
            sets["nq301, held out"].append(
                Item(case | {"candidate": row["answer"]}, row["equivalent"], others)
            )
    names = ["Natural, held out", *ADVERSARIAL, "ja-vicuna, decided by GPT-4", "nq301, held out"]
    return {
        name: random.Random(0).sample(sets[name], len(sets[name]))
        for name in [*names, "Natural, tuning half"]
    }


class CacheOnly(Session):
    async def fetch(self, request: Request, schema: Any) -> Reply:
        raise CallError("It is not judged yet.", "permanent")


def outcome(scores: list[Score]) -> float:
    """The candidate's, from the two orders."""
    return (1 - scores[0].value + scores[1].value) / 2


def verdicts(items: list[Item], judge: str, *, calls: bool) -> list[float | None]:
    """The candidate's outcome: of a pair as ``compare`` finds it, and of one answer as the gate does."""
    sides = {side: {"column": side} for side in ("baseline", "candidate") if side in items[0].case}
    cases = [item.case for item in items]
    rubric = Rubric(pl.Experiment(cases=cases, columns={"input": "query"}, judge=judge, **sides))
    setup, threshold = rubric.setup, Thresholds().acceptable_variance
    paired = len(sides) == 2
    grader = rubric.grader(QUALITY, "candidate") if paired else setup.judge.similarity(None, threshold)[0]
    task = Task(list(setup.variants.values()), grader)
    engine = Engine(setup.cases, [task])

    async def from_cache() -> None:
        async with CacheOnly(Path.cwd(), [], loop.Monitor(), Budget(None, None)) as session:
            await engine.run(session)

    if calls:
        setup.call(engine.run, setup.models(engine))
    else:
        loop.run(from_cache())
    found = []
    for case in setup.cases:
        scores = task.scores[case.id, 0]
        if scores[0].error == "It is not judged yet.":
            found.append(None)
        elif scores[0].value is None:
            # A case that the judge could not grade counts against it.
            found.append(0.5)
        elif paired:
            found.append(outcome(scores))
        else:
            found.append(float(scores[0].value >= threshold))
    return found


def judge_all(sets: dict[str, list[Item]], judge: str) -> None:
    first, *middle, last = sets.values()
    # An answer of nq301 takes a tenth of the time of a pair.
    turns = [chunks(items, 1 if "baseline" in items[0].case else 8) for items in middle]
    in_turn = [chunk for turn in zip_longest(*turns) for chunk in turn if chunk]
    for chunk in [*chunks(first, 1), *in_turn, *chunks(last, 1)]:
        if "baseline" not in chunk[0].case:
            verdicts(chunk, "local", calls=True)
        print(chunk[0].case["id"], verdicts(chunk, judge, calls=True), flush=True)


def chunks(items: list[Item], size: int) -> list[list[Item]]:
    return [items[i : i + size] for i in range(0, len(items), size)]


def share(right: int, n: int) -> str:
    interval = binomtest(right, n).proportion_ci(method="wilson")
    return f"{right / n:.1%} ({interval.low:.1%} to {interval.high:.1%})"


def table(sets: dict[str, list[Item]], judge: str) -> None:
    print("| Set | Judged | Right, undecided, wrong | Agreement (95% interval) | Others, on the same |")
    print("| --- | --- | --- | --- | --- |")
    for name, items in sets.items():
        found = zip(items, verdicts(items, judge, calls=False), strict=True)
        done = [(item, value) for item, value in found if value is not None]
        if not done:
            print(f"| {name} | 0 of {len(items)} | | | |")
            continue
        right, tied = sum(item.truth == value for item, value in done), sum(v == 0.5 for _, v in done)
        same, others = [item for item, _ in done], defaultdict(list)
        if "baseline" not in same[0].case:
            small = zip(same, verdicts(same, "local", calls=False), strict=True)
            others["small scorer"] = [item.truth == value for item, value in small]
        for item in same:
            for other, accuracy in item.others.items():
                others[other.replace("__", " ")].append(accuracy)
        theirs = ", ".join(
            f"{other} {mean(marks):.1%}" for other, marks in others.items() if len(marks) == len(done)
        )
        counts = f"{right}, {tied}, {len(done) - right - tied}"
        print(f"| {name} | {len(done)} of {len(items)} | {counts} | {share(right, len(done))} | {theirs} |")


class Leaning:
    """Stands in for a session. Its judge sees only noise, and adds its lean to the first answer."""

    def __init__(self, lean: float) -> None:
        self.lean, self.random = lean, random.Random(lean)

    async def ask(self, request: Request) -> Reply:
        odds = self.lean + self.random.gauss()
        return Reply("A", logprobs={"A": -math.log1p(math.exp(-odds)), "B": -math.log1p(math.exp(odds))})


def simulate(runs: int = 400, n: int = 30) -> None:
    cases = [{"input": f"Question {i}", "a": "One.", "b": "Two."} for i in range(n)]
    sides = {"baseline": {"column": "a"}, "candidate": {"column": "b"}}
    rubric = Rubric(pl.Experiment(cases=cases, judge=JUDGE, **sides))
    grader = rubric.grader(QUALITY, "candidate")

    async def better(session: Any) -> bool:
        values = []
        for case in rubric.setup.cases:
            scores = await grader.grade(session, case, [Output(case.id, side, 0, side) for side in sides])
            values.append(outcome(scores))
        return Preference().read(Tally(Counts.of(np.array(values)))).verdict == "BETTER"

    for lean in (0, 3, -10, 19):
        session = Leaning(lean)
        count = sum(asyncio.run(better(session)) for _ in range(runs))
        print(f"Lean {lean}, {n} cases: BETTER in {share(count, runs)} of {runs} runs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how often a probability judge agrees with people.")
    parser.add_argument("data", type=Path, nargs="?", help="the folder with llmbar, ja-vicuna and nq301")
    parser.add_argument("cache", type=Path, nargs="?", default=Path(), help="a folder for the replies")
    parser.add_argument("--judge", default=JUDGE)
    parser.add_argument("--table", action="store_true", help="print the figures so far, and make no call")
    parser.add_argument("--simulate", action="store_true", help="simulate a judge that leans")
    args = parser.parse_args()
    if args.simulate:
        simulate()
        return
    if args.data is None:
        parser.error("name the folder of data.")
    sets = data_sets(args.data)
    args.cache.mkdir(parents=True, exist_ok=True)
    os.chdir(args.cache)
    if not args.table:
        judge_all(sets, args.judge)
    table(sets, args.judge)


if __name__ == "__main__":
    main()
