"""A search for a better prompt, and its one test on cases that the search never saw."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, Stopped, listing
from promptlab.graders.base import Answered
from promptlab.graders.questions import question
from promptlab.inputs.experiment import BASELINE, CANDIDATE, ExperimentLike, as_experiment
from promptlab.inputs.prompts import Case, Template, placeholders
from promptlab.inputs.sources import Source
from promptlab.models.budget import Spend
from promptlab.models.loop import Monitor, watching
from promptlab.models.replies import StrictReply
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.redaction import disguise
from promptlab.report.page import Badge, Banner, Block, Diff, Heading, Table, Text, count
from promptlab.report.result import Presentable
from promptlab.run.engine import Engine, Task
from promptlab.run.held_back import FEWEST_IN_A_PART, choose_part, nearest_share
from promptlab.run.history import save_attempt
from promptlab.run.plan import Plan, with_step
from promptlab.run.rubric import Rubric
from promptlab.run.setup import Setup
from promptlab.stats.intervals import Counts, bootstrap_interval
from promptlab.stats.outcomes import case_outcomes
from promptlab.suggest.diff import line_diff, word_diff
from promptlab.workflows.comparing import compare
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.explaining import Tagger, evidence, failing, propose_themes, sampled, shows

MAX_CALLS = 5000
"""The cap where the experiment sets none."""
_MOST_HELD = 200
ROUNDS, PATIENCE, EDITS, SIZES = 10, 5, 3, (24, 48, 96)
_FEWEST_FAILURES, _TAGGED, _RECURRING, _SCREENED = 4, 16, 3, 5
# An edit that mends every failure of one dimension gains one half, so these are three and two of five.
_MENDS, _HELPS = 0.29, 0.19
# The search only chooses, and claims nothing, so it can go by looser bounds than a verdict.
_LUCK, _HOPE = 0.05, 0.2
_COPIED, _SHORTEST = 40, 5
_REWRITE = """Another assistant followed the quoted prompt, and gave the faulty answers. Aim at {aim}
Find a general rule that would have led it to the right answers, and copy no input or answer. Then write its \
prompt again, with a sentence or two added, reworded or removed, so that the prompt states your rule. Keep \
the intent, and every other line, message and placeholder exactly as it is.
Reply with one JSON object: your rule in one sentence as the reason, then that assistant's whole new prompt.
{{"reason": "...", "prompt": "..."}}"""


class Rewrite(StrictReply):
    reason: str = ""
    prompt: str


@dataclass(eq=False)
class Edit:
    """One proposal, and what became of it."""

    round: int
    reason: str
    prompt: str
    outcome: str = ""
    n_cases: int = 0


class Search:
    """It is given the cases that it may see, and reads no others."""

    def __init__(self, rubric: Rubric, cases: Sequence[Case]) -> None:
        self.rubric, self.setup, self.cases = rubric, rubric.setup, cases[: SIZES[-1]]
        self.start = self.best = self.setup.prompts[CANDIDATE] or ""
        # Every edit is held to the same graders, whose instructions no edit is part of.
        self.graders = [rubric.grader(dimension, CANDIDATE) for dimension in rubric.dimensions]
        self.sizes = sorted({min(size, len(self.cases)) for size in SIZES})
        self.attempts: list[Edit] = []
        self.spends: list[Spend] = []

    def side(self, prompt: str) -> Source:
        source = self.setup.experiment.contenders[CANDIDATE]
        return source if prompt == self.start else Source(text=prompt, model=source.model)

    @property
    def is_baseline(self) -> bool:
        same_model = self.setup.settings.get(BASELINE) == self.setup.settings[CANDIDATE]
        return same_model and self.best == self.setup.prompts[BASELINE]

    async def run(self, session: Session) -> None:
        misses = 0
        for number in range(1, ROUNDS + 1):
            session.monitor.spend = Spend()
            self.spends.append(session.monitor.spend)
            # After every second miss, the failures are drawn from a larger sample.
            graded = await self._diagnose(session, self.sizes[min(misses // 2, len(self.sizes) - 1)])
            aims = await self._aims(session, graded)
            edits = await self._propose(session, graded, aims, number)
            winner = await self._race(session, edits) if edits else None
            self.best, misses = (winner.prompt, 0) if winner else (self.best, misses + 1)
            if misses == PATIENCE:
                return

    async def _diagnose(self, session: Session, fewest: int) -> Engine:
        """Grade the best prompt on a growing sample, until it has failed often enough to learn from."""
        best = self.setup.variant(CANDIDATE, CANDIDATE, self.best)
        graders = [grader for grader in self.graders if not grader.dimension.measure]
        readings = [[Task([best], self.rubric.grader(g.dimension, CANDIDATE, alone=True)) for g in graders]]
        if any(grader.pairwise for grader in graders) and not self.is_baseline:
            readings.insert(0, [Task([self.setup.variants[BASELINE], best], grader) for grader in graders])
        engines = [Engine(self.cases[:n], tasks) for tasks in readings for n in self.sizes if n >= fewest]
        found = {}
        for engine in engines:
            await engine.run(session)
            found[engine] = sum(bool(failing(engine, case)) for case in engine.cases)
            if found[engine] >= _FEWEST_FAILURES:
                break
        return max(found, key=found.__getitem__)

    async def _aims(self, session: Session, graded: Engine) -> list[tuple[str, list[Case]]]:
        """Each fault with the failures that show it, the commonest first."""
        failures = [case for case in graded.cases if failing(graded, case)]
        judge, themes = self.setup.judge.model, {}
        with suppress(CallError):
            themes = await propose_themes(session, judge, evidence(graded, failures))
        task = Task(graded.variants[-1:], Tagger(judge, themes))
        tagging = Engine(failures[:_TAGGED] if themes else [], [task])
        tagging.outputs = graded.outputs
        await tagging.run(session)
        aims = []
        for name, description in themes.items():
            showing = [case for case in tagging.cases if shows(task.scores[case.id, 0][0], name)]
            if len(showing) >= _RECURRING:
                aims.append((f"this fault: {name}. {description}", showing))
        return sorted(aims, key=lambda aim: -len(aim[1])) or [("the commonest fault.", failures)]

    async def _propose(
        self, session: Session, graded: Engine, aims: list[tuple[str, list[Case]]], number: int
    ) -> dict[Edit, list[Case]]:
        """The edits that may be tried, each with the failures that it is meant to mend."""
        dimensions = self.rubric.dimensions
        qualities = "\n".join(f"{d.id}: {d.description or d.rule or d.measure}" for d in dimensions)
        intent, judge = self.setup.experiment.intent, self.setup.judge.model
        given = [("qualities_to_keep", qualities), ("intent", intent), ("prompt", self.best)]

        async def write(position: int) -> tuple[Edit, list[Case]]:
            aim, cases = aims[position % len(aims)]
            material, repeat = [*evidence(graded, cases), *given], number * EDITS + position
            request = question(judge, material, _REWRITE.format(aim=aim), Rewrite, repeat)
            try:
                new = (await session.ask(request, Rewrite)).parsed
            except CallError as error:
                return Edit(number, error.message, ""), []
            return Edit(number, new.reason, _with_last_line(self.best, new.prompt)), cases[:_SCREENED]

        session.monitor.total += EDITS
        edits = dict(await session.each(range(EDITS), write))
        self.attempts += edits
        if not any(edit.prompt for edit in self.attempts):
            raise PromptlabError(f"The judge wrote no edit: {self.attempts[0].reason} Run again.")
        for edit in edits:
            if why := refusal(self.setup, self.best, edit.prompt, self.cases):
                edit.outcome = f"refused: {why}"
        return {edit: cases for edit, cases in edits.items() if not edit.outcome}

    async def _race(self, session: Session, edits: dict[Edit, list[Case]]) -> Edit | None:
        """Each edit meets the failures that it aims at. Then the best of them get growing samples."""
        names = {edit: f"edit {n}" for n, edit in enumerate(edits, 1)}
        sides = {name: self.side(edit.prompt) for edit, name in names.items()}
        race = self.setup.experiment.replace(baseline=self.side(self.best), candidate=None, candidates=sides)
        setup = Setup(race)
        graders, variants = [*self.graders, Answered(self.rubric.dimensions)], setup.variants
        tasks = {e: [Task([variants[BASELINE], variants[names[e]]], g) for g in graders] for e in edits}
        whole = Engine(self.cases, [task for own in tasks.values() for task in own])

        async def play(edit: Edit, cases: Sequence[Case]) -> _Standing:
            engine = Engine(cases, tasks[edit])
            engine.outputs = whole.outputs
            await engine.run(session)
            edit.n_cases, edit.outcome = len(cases), "dropped: no clear gain"
            return _Standing(engine)

        first = {}
        for edit, cases in edits.items():
            # By one dimension, since on the others a grader's slips come right under any wording.
            first[edit] = max((await play(edit, cases or self.cases[:_SCREENED])).gains)
        ranking, winner = sorted(edits, key=lambda edit: -first[edit]), None
        for edit in ranking:
            # Some failures go away under any wording, but seldom most of those with one fault.
            mends = first[edit] >= _MENDS and len(edits[edit]) >= _RECURRING
            if winner:
                edit.outcome = "dropped: another did better"
            elif mends or (edit is ranking[0] and first[edit] >= _HELPS):
                for size in self.sizes:
                    standing = await play(edit, self.cases[:size])
                    if standing.doubts:
                        edit.outcome = f"dropped: it looked worse on {', '.join(standing.doubts)}"
                    elif sum(standing.gains) > 0 and (mends or standing.clear):
                        winner, edit.outcome = edit, "kept"
                    if winner or standing.harmful or not (mends or standing.promising):
                        break
        self._save(setup, whole, tuple(names.values()))
        return winner

    def _save(self, setup: Setup, engine: Engine, names: tuple[str, ...]) -> None:
        setup.spend = self.spends[-1]
        # A round that is replayed from the cache is no new attempt.
        if not setup.spend.calls:
            return
        notes = ["Unconfirmed: this is a round of `improve`, and its baseline is the best prompt so far."]
        run = setup.record(engine, self.rubric.dimensions, notes=notes, part="iteration", unconfirmed=True)
        result = Comparison(run, names[0], BASELINE, names).leader()
        save_attempt(setup.experiment, replace(result.to_saved(""), kind="search"))


class _Standing:
    """An edit against the best prompt so far."""

    def __init__(self, engine: Engine) -> None:
        self.gains: list[float] = []
        self.doubts: list[str] = []
        self.harmful = self.promising = self.clear = False
        old, new = engine.variants
        outcomes = case_outcomes(engine.scores(engine.tasks), new.name, old.name)
        for task in engine.tasks:
            name = task.grader.dimension.id
            counts = Counts.of(outcomes["value"][outcomes["dimension"] == name].to_numpy(float))
            if not counts.n:
                raise PromptlabError(f"No answer could be graded on {name}. `promptlab compare` tells why.")
            low, high = bootstrap_interval(counts, _LUCK, n_resamples=2000)
            self.gains.append(counts.preference - 0.5)
            self.promising |= bootstrap_interval(counts, _HOPE, n_resamples=2000)[0] > 0.5
            self.clear |= low > 0.5
            broken = task.grader.dimension.required and counts.losses > 0
            # The best prompt was chosen on these cases, partly by luck, so a few losses only call for more.
            self.harmful |= broken or high < 0.5 - task.margin
            if broken or counts.preference < 0.5 - task.margin:
                self.doubts.append(name)
        self.promising &= sum(self.gains) > 0


def _with_last_line(old: str, new: str) -> str:
    """A small model takes a last line with placeholders for data, and leaves it out however it is asked."""
    instructions, _, last = old.rstrip().rpartition("\n")
    if instructions and new.strip() and "{{" in last and "{{" not in new:
        return f"{new.rstrip()}\n\n{last}"
    return new


def refusal(setup: Setup, old: str, new: str, cases: Sequence[Case]) -> str:
    """Why this edit may not be tried, or "". ``cases`` are those that its author may have seen."""
    if not new.strip() or new.split() == old.split():
        return "it changes nothing" if new.strip() else "it is empty"
    try:
        if changed := set(placeholders(old)) ^ set(placeholders(new)):
            return f"it adds or drops the placeholder {listing(sorted(changed))}"
        before, after = (Template(text, setup.frame, "the edit").messages(cases[0]) for text in (old, new))
    except PromptlabError as error:
        return str(error)
    # Where there was no prompt, any edit adds a system message.
    if old.strip() and [message["role"] for message in before] != [message["role"] for message in after]:
        return "it changes the messages or their roles"
    return "it copies a case or a reference" if _copies(_words(old), _words(new), cases) else ""


def _copies(old: str, new: str, cases: Sequence[Case]) -> bool:
    texts = Counter(
        _words(text) for case in cases for text in {case.question, case.context, *case.references}
    )
    for text, n in texts.items():
        pieces = [text[start : start + _COPIED] for start in range(len(text) - _COPIED + 1)]
        # One word, or a short text that cases share, is a label, which a prompt may well name.
        if n == 1 and len(text) >= _SHORTEST and not (text.isascii() and text.isalpha()):
            pieces.append(text)
        if any(piece in new and piece not in old for piece in pieces):
            return True
    return False


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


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
        judge=rubric.setup.writer("prompts"),
        dimensions=list(rubric.dimensions),
        held_back=given.held_back or nearest_share(rubric.setup.cases, min(0.5, _MOST_HELD / units)),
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
    columns = zip(*map(astuple, spends), strict=True)
    return Spend(*map(sum, columns))
