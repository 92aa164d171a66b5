"""A search for a better prompt, and its one test on cases that the search never saw."""

from dataclasses import asdict, astuple, dataclass
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, Stopped
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.models.budget import Spend
from promptlab.models.loop import Monitor, watching
from promptlab.redaction import disguise
from promptlab.report.page import Badge, Banner, Block, Diff, Heading, Table, Text, count
from promptlab.report.result import Presentable
from promptlab.run.held_back import FEWEST_IN_A_PART, choose_part
from promptlab.run.plan import Plan
from promptlab.run.rubric import Rubric
from promptlab.suggest.diff import line_diff, word_diff
from promptlab.workflows.comparing import compare
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.evidence import sampled
from promptlab.workflows.searching import EDITS, PATIENCE, ROUNDS, Edit, Search
from promptlab.workflows.writing import with_step, writer

MAX_CALLS = 5000
"""The cap where the experiment sets none."""
_MOST_HELD = 200


@dataclass(frozen=True, repr=False)
class Improvement(Presentable):
    """``comparison`` is the test on the held-back cases, or None if there was nothing to test."""

    start: str
    best: str
    comparison: Comparison | None
    attempts: list[Edit]
    spend: Spend

    title = "The search for a better prompt"

    @property
    def decision(self) -> str:
        return self.comparison.decision if self.comparison else "INCONCLUSIVE"

    @property
    def prompt(self) -> str | None:
        """The new prompt, only if it is confirmed."""
        return self.best if self.comparison and self.comparison.exit_code() == 0 else None

    @property
    def reason(self) -> str:
        if self.comparison is None:
            found = "No edit helped" if self.best == self.start else "The search led back to the baseline"
            return f"{found}, so the held-back cases were not used."
        tested = "No edit helped, so the candidate itself" if self.best == self.start else "The best edit"
        result = "confirmed" if self.prompt is not None else "not confirmed, so no prompt is offered"
        return f"{tested} was tested on the held-back cases, and is {result}. {self.comparison.reason}"

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        tested = self.comparison.to_dict() if self.comparison else {"by_dimension": {}, "notes": []}
        return {
            "decision": self.decision,
            "reason": self.reason,
            "prompt": self.prompt,
            "diff": self.prompt and line_diff(self.start, self.prompt),
            "by_dimension": tested["by_dimension"],
            "attempts": list(map(asdict, self.attempts)),
            "spend": asdict(self.spend),
            "notes": tested["notes"],
        }

    def blocks(self, *, full: bool) -> list[Block]:
        blocks: list[Block] = [Banner(Badge(self.decision), self.reason)]
        if self.prompt is not None:
            blocks.append(Diff(word_diff(self.start, self.prompt)))
        if self.comparison:
            blocks += [*self.comparison.statistics(), *self.comparison.remarks()]
        rows = [[str(e.round), e.outcome, str(e.n_cases), e.reason] for e in self.attempts]
        attempts = Table(["Round", "Outcome", "Cases", "The edit's reason"], rows)
        return [*blocks, Heading("Attempts"), attempts, Text(f"This run: {self.spend}.", "quiet")]


def _search(experiment: ExperimentLike, candidate: str | None) -> Search:
    rubric = Rubric(experiment)
    given, units = rubric.setup.experiment, len(sampled(rubric.setup.cases))
    name = given.contender(candidate)
    start = rubric.setup.prompts[name]
    if start is None or disguise(start) != start:
        problem = "has no prompt. Give it a `file`" if start is None else "holds a secret. Take that out"
        raise PromptlabError(f"{given.name}: {name} cannot be rewritten, since it {problem}.")
    pinned = given.replace(
        baseline=given.baseline or given.contenders[name],
        candidate=given.contenders[name],
        candidates={},
        judge=writer(rubric.setup, "prompts"),
        dimensions=list(rubric.dimensions),
        held_back=given.held_back or min(0.5, _MOST_HELD / units),
        max_calls=MAX_CALLS if given.max_calls is None else given.max_calls,
    )
    rubric = Rubric(pinned)
    cases = sampled(choose_part(rubric.setup, confirm=False).cases)
    if min(units - len(cases), len(cases)) < FEWEST_IN_A_PART:
        raise PromptlabError(
            f"{given.name}: {count(units, 'case')} are too few to confirm a gain. The search and the "
            f"held-back test each need {FEWEST_IN_A_PART}: add some with `promptlab cases`."
        )
    return Search(rubric, cases)


def plan_improve(experiment: ExperimentLike, *, candidate: str | None = None) -> Plan:
    """The most that ``improve`` could cost. What it asks depends on the replies, so this is a bound."""
    search = _search(experiment, candidate)
    setup, pinned = search.setup, search.setup.experiment
    held = len(choose_part(setup, confirm=True).cases)
    answers = ROUNDS * (EDITS + 2) * len(search.cases) + 2 * held * pinned.repeats
    verdicts = answers * sum(1 + grader.pairwise for grader in search.graders if grader.paid)
    verdicts += ROUNDS * len(search.cases)
    writing = ROUNDS * (EDITS + 1)
    share = min(1, (pinned.max_calls or 0) / (answers + verdicts + writing))
    read = len(search.start + search.cases[0].question + search.cases[0].context) // 4
    remark = (
        f"{held:,} are held back for one test. The search ends after {PATIENCE} rounds with no gain, usually "
        f"far below this bound, and stops at {pinned.max_calls:,} calls (`max_calls`)."
    )
    names = [dimension.id for dimension in pinned.dimensions]
    plan = Plan(pd.DataFrame(), len(setup.cases), setup.frame.provenance.roles, names, {}, setup.notes)
    plan.remarks.append(remark)
    plan = with_step(plan, "answering", pinned.model_of("candidate"), int(answers * share), read, 300)
    plan = with_step(plan, "judging", setup.judge.model, int(verdicts * share), read + 600, 100)
    return with_step(plan, "rewriting", setup.judge.model, int(writing * share), read + 3000, read + 100)


def improve(
    experiment: ExperimentLike, *, candidate: str | None = None, progress: bool | Monitor = True
) -> Improvement:
    """Search for a better prompt, from the candidate, and test it once on held-back cases.

    The attempts are saved in the history. No prompt file is changed.
    """
    search = _search(experiment, candidate)
    pinned, tested = search.setup.experiment, None
    models = [variant.model for variant in search.setup.variants.values() if variant.model]
    with watching(progress) as monitor:
        search.setup.call(search.run, [*models, search.setup.judge.model], monitor)
        spent = _total(search.spends)
        monitor.spend = Spend()
        rest = pinned.replace(
            candidate=search.side(search.best),
            max_calls=max((pinned.max_calls or 0) - spent.calls, 0),
            max_cost=pinned.max_cost and max(pinned.max_cost - spent.cost, 0),
        )
        if not as_experiment(experiment).dimensions:
            # The edit may break what no dimension so far looks at.
            known = {dimension.id for dimension in rest.dimensions}
            added = [dimension for dimension in Rubric(rest).suggested() if dimension.id not in known]
            rest = rest.replace(dimensions=[*rest.dimensions, *added])
        try:
            tested = None if search.is_baseline else compare(rest, confirm=True, progress=monitor)
        except Stopped:
            raise Stopped(
                "The held-back test stopped, on request or at the budget, with no verdict. The replies are "
                "kept: run again to go on from here."
            ) from None
    return Improvement(search.start, search.best, tested, search.attempts, _total([spent, monitor.spend]))


def _total(spends: list[Spend]) -> Spend:
    return Spend(*map(sum, zip(*map(astuple, spends), strict=True)))
