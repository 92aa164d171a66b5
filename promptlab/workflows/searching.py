"""The search for a better prompt: read its failures, race a few edits, and go on from the winner."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from promptlab.errors import PromptlabError
from promptlab.graders.base import Answered
from promptlab.inputs.experiment import BASELINE, CANDIDATE
from promptlab.inputs.prompts import Case
from promptlab.inputs.sources import Source
from promptlab.models.budget import Spend
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.run.engine import Engine, Task
from promptlab.run.history import save_attempt
from promptlab.run.rubric import Rubric
from promptlab.run.setup import Setup
from promptlab.stats.intervals import Counts, bootstrap_interval
from promptlab.stats.outcomes import case_outcomes
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.evidence import Tagger, evidence, failing, propose_themes, shows
from promptlab.workflows.rewriting import refusal, rewrite

ROUNDS, PATIENCE, EDITS, SIZES = 10, 5, 3, (24, 48, 96)
_FEWEST_FAILURES, _TAGGED, _RECURRING, _SCREENED = 4, 16, 3, 5
# An edit that mends every failure of one dimension gains one half, so these are three and two of five.
_MENDS, _HELPS = 0.29, 0.19
# The search only chooses, and claims nothing, so it can go by looser bounds than a verdict.
_LUCK, _HOPE = 0.05, 0.2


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
            graded = await self._diagnose(session, self.sizes[: 1 + misses // 2][-1])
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

        async def write(position: int) -> tuple[Edit, list[Case]]:
            aim, cases = aims[position % len(aims)]
            examples, repeat = evidence(graded, cases), number * EDITS + position
            try:
                reply = await rewrite(session, self.rubric, self.best, examples, aim, repeat)
            except CallError as error:
                return Edit(number, error.message, ""), []
            return Edit(number, reply.reason, reply.prompt), cases[:_SCREENED]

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
