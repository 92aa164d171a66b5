"""`improve` and `explain` in a simulated world, and the gepa library in the same world.

    python benchmarks/improve.py {faults,judged-guard,nothing,harmful,gepa,themes} [RUNS] [FIRST_SEED]

`gepa` needs `pip install gepa`.
"""

import contextlib
import sys
import tempfile
from statistics import mean
from unittest import mock

from world import DIMENSIONS, EMPTY_THEMES, START, World

import promptlab as pl
from promptlab.workflows.improving import Search

BUDGETS = (250, 375, 500, 750, 1000, 1500, 2000, 3000)
WORLDS = {
    "faults": {},
    "judged-guard": {},
    "nothing": {"skill": 0, "harmful": 0},
    "harmful": {"harmful": 1},
}


def run(command, world, keys):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), world.serving():
        return command(pl.Experiment(**keys), progress=False)


def curve(trails):
    """The mean true gain of the prompt that the search would return, after so many calls."""
    points = []
    for budget in BUDGETS:
        gains = [[gain for calls, gain in [(0, 0), *trail] if calls <= budget][-1] for trail in trails]
        points.append(f"{budget}: {100 * mean(gains):.1f}")
    return f"gain in points, by calls: {', '.join(points)}"


def improved(name, seed):
    world, trail = World(seed, **WORLDS[name]), []

    def note(search, *_):
        """In place of saving the round, which takes a third of the time."""
        best = [START, *(edit.prompt for edit in search.attempts if edit.outcome == "kept")][-1]
        trail.append((world.calls, world.quality(best) - world.quality(START)))

    with mock.patch.object(Search, "_save", note):
        found = run(pl.improve, world, world.experiment(judged_guard=name == "judged-guard"))
    test = found.comparison.about.spend["calls"] if found.comparison else 0
    harmful = "Say more." in (found.prompt or "")
    return trail, (found.prompt is not None, harmful, trail[-1][1], world.calls - test, test)


def improving(name, seeds):
    trails, rows = zip(*(improved(name, seed) for seed in seeds), strict=True)
    confirmed, harmful, gain, search, test = map(mean, zip(*rows, strict=True))
    print(
        f"{name}, {len(seeds)} runs: confirmed {confirmed:.1%}, a harmful prompt offered {harmful:.1%}, "
        f"true gain {100 * gain:.1f} points, {search:.0f} calls to search and {test:.0f} to test; "
        f"{curve(trails)}"
    )


class Adapter:
    """The same answers, judge and rewriter. A call that was made before is free, as it is for us."""

    def __init__(self, world):
        self.world, self.known, self.proposals = world, {}, 0

    def evaluate(self, batch, candidate, capture_traces=False):
        from gepa.core.adapter import EvaluationBatch

        graded = [self._grade(candidate["prompt"], question) for question in batch]
        scores = [mean(verdict["pass"] for verdict in verdicts) for _, verdicts in graded]
        return EvaluationBatch(graded, scores, graded if capture_traces else None)

    def _grade(self, prompt, question):
        if (prompt, question) not in self.known:
            answer = self.world.answer(prompt, question)
            verdicts = [self.world.judge(name, answer) for name in list(DIMENSIONS)[:-1]]
            self.known[prompt, question] = (
                answer,
                [*verdicts, {"pass": "rambles" not in answer, "reason": ""}],
            )
        return self.known[prompt, question]

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return {"prompt": [{"answer": a, "feedback": verdicts} for a, verdicts in eval_batch.trajectories]}

    def propose_new_texts(self, candidate, reflective_dataset, components_to_update):
        self.proposals += 1
        return {"prompt": self.world.rewrite(candidate["prompt"], str(reflective_dataset), self.proposals)}


def by_gepa(seed, validation):
    """It gets 75 cases, as our search does, and its gain is that of its own best candidate."""
    import gepa

    world, trail = World(seed), []

    def spent(state):
        scores = state.program_full_scores_val_set
        best = state.program_candidates[scores.index(max(scores))]["prompt"]
        trail.append((world.calls, world.quality(best) - world.quality(START)))
        return world.calls >= BUDGETS[-1] or state.i > 1000

    questions = [case["input"] for case in world.experiment(75)["cases"]]
    parts = questions[validation:], questions[:validation]
    gepa.optimize(
        {"prompt": START}, *parts, Adapter(world), stop_callbacks=spent, logger=mock.Mock(), seed=seed
    )
    return trail


def against_gepa(seeds):
    for validation in (16, 30, 45):
        print(f"gepa, {validation} validation cases; {curve([by_gepa(n, validation) for n in seeds])}")


def explaining(seeds):
    covered, found, false = [], [], []
    for seed in seeds:
        world = World(seed)
        mended = "\n".join([START, *(f"Never {fault}." for fault in world.planted)])
        themes = run(pl.explain, world, world.experiment() | {"baseline": {"text": mended}}).themes
        false.append(any(theme.confirmed for theme in themes if theme.name in [*EMPTY_THEMES, "rambles"]))
        for fault in world.planted:
            theme = next((theme for theme in themes if theme.name == fault), None)
            truth = world.rates(START)[fault] - world.rates(mended)[fault]
            found.append(bool(theme and theme.confirmed))
            covered.append(bool(theme and theme.ci95[0] <= truth <= theme.ci95[1]))
    print(
        f"themes, {len(seeds)} runs: found with the true difference inside the interval {mean(covered):.1%}, "
        f"confirmed {mean(found):.1%}, runs that confirm an empty theme {mean(false):.1%}"
    )


if __name__ == "__main__":
    which, runs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100
    first = int(sys.argv[3]) if len(sys.argv) > 3 else 0
    seeds = range(first, first + runs)
    if which in WORLDS:
        improving(which, seeds)
    else:
        {"gepa": against_gepa, "themes": explaining}[which](seeds)
