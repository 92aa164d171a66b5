"""Step 4: answering and judging, case by case, until the cases run out or every verdict is settled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.frames import Frame
from promptlab.graders.grading import Grader, Judgment, Pair
from promptlab.inputs.experiment import BASELINE
from promptlab.inputs.prompts import Case, Template, shared_lines
from promptlab.models.loop import Monitor, run, together, watching
from promptlab.models.session import Session
from promptlab.stats.outcomes import case_outcomes
from promptlab.stats.sampling import rounds
from promptlab.stats.verdicts import MAX_MISSING, Method, Sampling, settled
from promptlab.workflows.answers import Answerer, Output
from promptlab.workflows.study import Study

_JUDGMENT = [column.name for column in fields(Judgment)]
_OUTPUT = [column.name for column in fields(Output)]


@dataclass(eq=False)
class Contest:
    """Two sides on one dimension."""

    baseline: Answerer
    candidate: Answerer
    grader: Grader
    instructions: Template
    sampling: Sampling = "fixed"
    skipped: bool = False
    """Answered but not graded, as a free grader is in a rehearsal."""
    judged: dict[tuple[str, int], tuple[Judgment, Judgment]] = field(default_factory=dict)

    def told(self, case: Case) -> str:
        # The judge sees these two in full, each in its own place.
        return self.instructions.fill({**case.row, "input": "(the input)", "context": "(the context)"})

    async def judge(self, session: Session, case: Case, repeat: int) -> None:
        if self.skipped:
            return
        old, new = (side.outputs[case.id, repeat] for side in (self.baseline, self.candidate))
        if old.text is None or new.text is None:
            broken = new if new.text is None else old
            missing = Judgment(
                error=f"{broken.variant}: {broken.error}", candidate_failed=old.text is not None
            )
            self.judged[case.id, repeat] = missing, missing
            return
        if old.model and new.model and old.model != new.model:
            raise PromptlabError(
                f'Case "{case.id}": {old.variant} was answered by {old.model} and {new.variant} by '
                f"{new.model}, so a verdict would mix the prompt's effect with the model's. Pin the model's "
                "version, and fetch the answers again with --refresh (in Python, refresh=True)."
            )
        pair = Pair(case, old.text, new.text, self.told(case), repeat)
        self.judged[case.id, repeat] = await self.grader.grade(session, pair)

    def rows(self, positions: dict[str, int]) -> pd.DataFrame:
        names, values, dimension = (
            (self.baseline.name, self.candidate.name),
            attrgetter(*_JUDGMENT),
            self.grader.dimension,
        )
        rows = [
            (case, dimension.id, repeat, *order, *values(judgment))
            for case, repeat in sorted(self.judged, key=lambda key: (positions[key[0]], key[1]))
            for order, judgment in zip((names, names[::-1]), self.judged[case, repeat], strict=True)
        ]
        frame = pd.DataFrame(rows, columns=["id", "dimension", "repeat", "model_a", "model_b", *_JUDGMENT])
        frame = frame.astype(dict.fromkeys(["score", "a_pass", "b_pass"], float))
        return frame.assign(margin=self.grader.margin, required=dimension.required, sampling=self.sampling)


def instructions(study: Study, candidate: str) -> Template:
    """What the judge is told that both sides were asked to do."""
    if study.experiment.instructions is not None:
        return Template(study.experiment.instructions, study.frame, "`instructions`")
    texts = study.prompts[BASELINE], study.prompts[candidate]
    shared = Template(shared_lines(*texts), study.frame, "the prompts")
    old, new = (Template(text or "", study.frame, "the prompts") for text in texts)
    # A value that both prompts place, such as the target language, is part of the question even where its
    # line was reworded. Cases with no input are shown by these values already.
    unseen = [
        f"{name}: {{{{{name}}}}}"
        for name, column in old.columns.items()
        if new.places(column) and not shared.places(column) and column not in ("input", "context")
    ] * ("input" in study.frame.attrs["roles"])
    return Template("\n".join(filter(None, [shared.text, *unseen])), study.frame, "the prompts")


class Trial:
    def __init__(self, contests: Sequence[Contest], cases: Sequence[Case], repeats: int) -> None:
        self.contests, self.cases, self._repeats = contests, cases, range(repeats)
        self._positions = {case.id: position for position, case in enumerate(cases)}

    @property
    def answerers(self) -> list[Answerer]:
        return _sides(self.contests)

    @property
    def judged(self) -> bool:
        """Whether any dimension needs the judge."""
        return any(contest.grader.dimension.rule is None for contest in self.contests)

    def execute(
        self, study: Study, progress: bool | Monitor, dask: Any, *, stop_early: bool = False, seed: int = 0
    ) -> Monitor:
        """Run with real calls, and wait."""

        async def work() -> None:
            async with study.session(study.models(judged=self.judged), monitor, dask) as session:
                await self.run(session, stop_early=stop_early, seed=seed)

        with watching(progress) as monitor:
            run(work(), monitor)
        return monitor

    async def run(self, session: Session, *, stop_early: bool = False, seed: int = 0) -> None:
        planned = list(rounds(list(self._positions), seed))
        planned = planned if stop_early else [[position for batch in planned for position in batch]]
        open_contests = list(self.contests)
        for contest in open_contests:
            contest.sampling = (
                "exhausted" if len(planned) > 1 and not contest.grader.dimension.required else "fixed"
            )
        session.monitor.total = len(self.cases)
        for batch in planned:
            await session.each(
                [self.cases[i] for i in batch], lambda case: self._play(session, case, open_contests)
            )
            if batch is planned[-1]:
                break
            open_contests[:] = [contest for contest in open_contests if not self._over(contest, seed)]
            if not open_contests:
                break

    async def _play(self, session: Session, case: Case, contests: Sequence[Contest]) -> None:
        await together(
            *(side.answer(session, case, repeat) for side in _sides(contests) for repeat in self._repeats)
        )
        await together(
            *(contest.judge(session, case, repeat) for contest in contests for repeat in self._repeats)
        )

    def _over(self, contest: Contest, seed: int) -> bool:
        outcomes = case_outcomes(contest.rows(self._positions), contest.candidate.name, contest.baseline.name)
        method = Method(
            contest.grader.margin, contest.grader.dimension.required, family=len(self.contests), seed=seed
        )
        if settled(outcomes, method):
            contest.sampling = "stopped"
            return True
        # With this many missing, no more cases could give a verdict.
        return bool((outcomes["outcome"] == "missing").sum() > MAX_MISSING * len(self.cases))

    def judgments(self) -> pd.DataFrame:
        return Frame(
            pd.concat([contest.rows(self._positions) for contest in self.contests], ignore_index=True)
        )

    def outputs(self) -> pd.DataFrame:
        found = [output for side in self.answerers for output in side.outputs.values()]
        return outputs_frame(sorted(found, key=lambda output: (self._positions[output.id], output.repeat)))


def outputs_frame(outputs: Sequence[Output]) -> Frame:
    values: Any = attrgetter(*_OUTPUT)
    return Frame([values(output) for output in outputs], columns=_OUTPUT)


def _sides(contests: Sequence[Contest]) -> list[Answerer]:
    return list(dict.fromkeys(side for contest in contests for side in (contest.baseline, contest.candidate)))
