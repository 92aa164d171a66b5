"""How the answers differ, in plain words. Themes are proposed on some cases and counted on others."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field, create_model

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, export, state_folder
from promptlab.graders.base import Answered, Output, Pointwise, Score
from promptlab.graders.questions import Sections, question
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.editing import edit
from promptlab.inputs.experiment import BASELINE, Experiment, ExperimentLike
from promptlab.inputs.prompts import Case
from promptlab.inputs.settings import Model
from promptlab.models.loop import Monitor
from promptlab.models.replies import StrictReply
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.redaction import redact, redact_data
from promptlab.report.page import Block, Text, count
from promptlab.run.engine import Engine, Task
from promptlab.run.held_back import FEWEST_IN_A_PART, choose_part
from promptlab.run.plan import Plan, dry_run, with_step
from promptlab.run.record import Result
from promptlab.run.rubric import Rubric
from promptlab.stats.intervals import ALPHA, N_RESAMPLES, Counts, bootstrap_interval, rate_interval
from promptlab.stats.outcomes import Floats
from promptlab.stats.stopping import uniform_hash
from promptlab.stats.verdicts import too_many_missing
from promptlab.workflows.comparison import Comparison
from promptlab.workflows.themes import Theme, theme_blocks, themes_path

_READ, _COUNTED, _EXAMPLES = 50, 100, 3
MOST_THEMES = 5
_LOST, _WON, _LONGEST = 10, 3, 1500
_PROPOSE = f"""Each example has a faulty answer. What do those answers do wrong? Name 1 to {MOST_THEMES} \
different faults, the commonest first. A name is three to six plain words that start with a verb and say \
what the answer does wrong, and never the subject of the input. Its description is one sentence that starts \
with "The answer", by which a reader of any single answer can tell whether it has that fault.
Reply with one JSON object:
{{"themes": [{{"name": "...", "description": "..."}}]}}"""
_TAGGING = """You say which themes one answer shows. Go by each description, and name a theme only if it is \
clearly true of the answer. Often none is. The themes are:"""
_TAG = 'Which themes does this answer show? Reply {"present": ["name"]}, or {"present": []} for none.'


class _Theme(StrictReply):
    name: str = Field(pattern=r"\S")
    description: str = Field(pattern=r"\S")


class _Themes(StrictReply):
    themes: list[_Theme]


class Tagger(Pointwise):
    """It sees one answer at a time, and nothing that tells the sides apart."""

    paid = True

    def __init__(self, judge: Model, themes: dict[str, str]) -> None:
        super().__init__(Dimension(id="(themes)", description="Shows no theme.", grader="judge"))
        self.judge, self.themes = judge, themes
        names = Field(json_schema_extra={"items": {"type": "string", "enum": list(themes)}})
        self.form = create_model("present", __base__=StrictReply, present=(list[str], names))

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        material = [
            ("input", case.question),
            ("context", case.context),
            *(("reference", reference) for reference in case.references),
            ("answer", output.shown or ""),
        ]
        task = "\n".join([_TAGGING, *(f"{name}: {text}" for name, text in self.themes.items())])
        asked = question(self.judge, material, _TAG, self.form, task=task)
        named = {name.strip().casefold() for name in (await session.ask(asked, self.form)).parsed.present}
        present = [name for name in self.themes if name.casefold() in named]
        return output.score(float(not present), metadata={"present": present})


def shows(tagged: Score, theme: str) -> bool:
    return tagged.metadata is not None and theme in tagged.metadata["present"]


def sampled(cases: Sequence[Case]) -> list[Case]:
    """One case of each unit, in a seeded order."""
    units = {case.unit: case for case in cases}
    return sorted(units.values(), key=lambda case: uniform_hash(case.unit, "themes"))


def failing(engine: Engine, case: Case, side: int = -1) -> list[str]:
    """The graders' reasons against one side's answer, by default the candidate's."""
    reasons = []
    for task in engine.tasks:
        values = [score.value for score in task.scores[case.id, 0]]
        own = task.scores[case.id, 0][side]
        # Where orders disagree, the judge went by position.
        undisputed = not task.grader.pairwise or values.count(1) == 1
        if own.value is not None and own.value < 0.5 and undisputed:
            reasons.append(f"{task.grader.dimension.id}: {own.reason}")
    return reasons


def evidence(engine: Engine, cases: Sequence[Case]) -> Sections:
    """Mostly the candidate's failures, and a few of the baseline's. The faulty answer is shown first."""
    lost = [(case, -1) for case in cases if failing(engine, case)][:_LOST]
    won = [(case, 0) for case in cases if failing(engine, case, 0) and not failing(engine, case)]
    # The judge's reasons go by letter, and each is from the order in which the faulty answer came first.
    label = "Faulty answer (A)" if any(task.grader.pairwise for task in engine.tasks) else "Faulty answer"
    sections = []
    for case, side in [*lost, *won[: max(_WON, _LOST // 2 - len(lost))]]:
        answers = [engine.outputs[variant.name, case.id, 0].shown or "" for variant in engine.variants]
        parts = {"Input": case.question, "Context": case.context, "Right answer": "\n".join(case.references)}
        parts[label] = answers.pop(side) or "(empty)"
        parts["Another answer (B)"] = "".join(answers)
        parts["The grader says"] = " ".join(failing(engine, case, side))
        lines = [f"{name}: {text[:_LONGEST]}" for name, text in parts.items() if text]
        sections.append(("example", "\n".join(lines)))
    return sections


async def propose_themes(session: Session, judge: Model, examples: Sections) -> dict[str, str]:
    """Each theme's description, by its name."""
    if not examples:
        return {}
    reply = await session.ask(question(judge, examples, _PROPOSE, _Themes), _Themes)
    themes: dict[str, str] = {}
    for theme in reply.parsed.themes:
        name, description = redact(theme.name.strip()), redact(theme.description)
        # A small model gives every theme the same name.
        if name in themes:
            name = f"{name} {len(themes) + 1}"
        if description not in themes.values():
            themes[name] = description
    return dict(list(themes.items())[:MOST_THEMES])


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    themes: list[Theme]
    n_cases: int
    n_missing: int

    title = "Themes in the answers"

    @property
    def calls_failed(self) -> bool:
        return too_many_missing(self.n_missing, self.n_cases)

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        sizes = {"n_cases": self.n_cases, "n_missing": self.n_missing}
        return {"themes": list(map(asdict, self.themes)), **sizes, "spend": self.about.spend}

    def blocks(self, *, full: bool) -> list[Block]:
        if not self.themes:
            return [Text(self.outage if self.calls_failed else "The cases that were read show no theme.")]
        test = "commoner in failing answers" if self.themes[0].baseline_rate is None else "a real difference"
        method = (
            f"Counted on {count(self.n_cases, 'case')}, none of which suggested the themes. Confirmed means "
            f"{test}, allowing for {count(len(self.themes), 'theme')}."
        )
        return [*theme_blocks(self.themes), Text(method, "quiet"), *self.spent()]


class _Explainer:
    def __init__(self, experiment: ExperimentLike, candidate: str | None) -> None:
        self.rubric = Rubric(experiment)
        self.setup = setup = self.rubric.setup
        self.name, self.judge = setup.experiment.contender(candidate), setup.writer("themes")
        cases = sampled(choose_part(setup, confirm=False).cases)
        if len(cases) < FEWEST_IN_A_PART:
            raise PromptlabError(
                f"{setup.experiment.name}: {count(len(cases), 'case')} are too few to find themes on some "
                f"and count them on others. It takes {FEWEST_IN_A_PART}: add some with `promptlab cases`."
            )
        first = min(len(cases) // 3, _READ)
        self.read, self.counted = cases[:first], cases[first : first + _COUNTED]
        self.sides = [setup.variants[side] for side in (BASELINE, self.name) if side in setup.variants]
        self.alone = len(self.sides) == 1
        dimensions = [dimension for dimension in self.rubric.dimensions if not dimension.measure]
        if not dimensions and not self.alone:
            dimensions = self.rubric.dimensions
        if not dimensions:
            raise PromptlabError(f"{setup.experiment.name}: nothing grades one answer. Add a dimension.")
        tasks = [Task(self.sides, self.rubric.grader(d, self.name, alone=self.alone)) for d in dimensions]
        # One prompt has no other side, so its failing answers are set against its passing ones.
        self.grading = Engine(self.read + self.counted if self.alone else self.read, tasks)
        self.tagging = self.grading

    async def run(self, session: Session) -> dict[str, str]:
        await self.grading.run(session)
        try:
            themes = await propose_themes(session, self.judge, evidence(self.grading, self.read))
        except CallError as error:
            raise PromptlabError(f"The judge could not propose themes: {error} Run again.") from None
        if themes:
            self.tagging = Engine(self.counted, [Task(self.sides, Tagger(self.judge, themes))])
            self.tagging.outputs = self.grading.outputs
            await self.tagging.run(session)
        return themes

    def theme(self, name: str, description: str, cases: Sequence[Case], alpha: float) -> Theme:
        marks = [self.tagging.tasks[0].scores[case.id, 0] for case in cases]
        seen = np.array([[shows(score, name) for score in pair] for pair in marks], float)
        rates = seen.mean(axis=0).tolist()
        if self.alone:
            interval = list(rate_interval(seen.sum(), len(seen)))
            failed = np.array([bool(failing(self.grading, case)) for case in cases])
            confirmed = _commoner(seen[failed], seen[~failed], alpha)
        else:
            counts = Counts.of(0.5 + (seen[:, 1] - seen[:, 0]) / 2)
            interval = [2 * bound - 1 for bound in bootstrap_interval(counts, alpha)]
            confirmed = interval[0] > 0 or interval[1] < 0
        side = -1 if rates[-1] >= rates[0] else 0
        showing = [case for case, shown in zip(cases, seen[:, side], strict=True) if shown]
        examples = []
        for case in showing[:_EXAMPLES]:
            answer = self.tagging.outputs[self.sides[side].name, case.id, 0].text
            examples.append({"id": case.id, "input": case.question, "answer": answer})
        before, ids = None if self.alone else rates[0], [case.id for case in showing]
        return Theme(name, description, before, rates[-1], interval, confirmed, redact_data(examples), ids)


def _commoner(one: Floats, other: Floats, alpha: float) -> bool:
    rng = np.random.default_rng(0)
    high, low = (rng.beta(x.sum() + 0.5, len(x) - x.sum() + 0.5, N_RESAMPLES) for x in (one, other))
    return bool(len(one) and len(other) and np.mean(high <= low) < alpha)


def plan_explain(experiment: ExperimentLike, *, candidate: str | None = None) -> Plan:
    """What ``explain`` would cost. It makes no call."""
    job = _Explainer(experiment, candidate)
    plan = with_step(dry_run(job.setup, job.grading), "proposing themes", job.judge, 1, 3000)
    if not job.alone:
        rest = dry_run(job.setup, Engine(job.counted, [Task(job.sides, Answered([]))]))
        steps = [*plan.steps.to_dict("records"), *rest.steps.assign(step="more answers").to_dict("records")]
        plan = replace(plan, steps=pd.DataFrame(steps))
    plan = with_step(plan, "tagging", job.judge, len(job.counted) * len(job.sides), 700, 20)
    return replace(plan, n_cases=len(job.read + job.counted), judge_requests={})


def explain(
    experiment: ExperimentLike, *, candidate: str | None = None, progress: bool | Monitor = True
) -> Explanation:
    """Themes in how the sides' answers differ, or in one prompt's failures, from 150 cases at most."""
    job = _Explainer(experiment, candidate)
    setup = job.setup
    proposed = setup.call(job.run, [*setup.models(job.grading), job.judge], progress)
    marks = job.tagging.tasks[0].scores
    tried = [case for case in job.tagging.cases if (case.id, 0) in marks]
    cases = [case for case in tried if all(score.value is not None for score in marks[case.id, 0])]
    themes = []
    if not too_many_missing(len(tried) - len(cases), len(cases)):
        themes = [job.theme(*theme, cases, ALPHA / len(proposed)) for theme in proposed.items()]
    themes.sort(key=lambda theme: (not theme.confirmed, (theme.baseline_rate or 0) - theme.candidate_rate))
    run = setup.record(job.tagging, job.rubric.dimensions)
    if themes and not job.alone:
        pair = Comparison(run, job.name)
        saved = {"themes": list(map(asdict, themes)), "answers": pair.answer_hashes}
        export(themes_path(state_folder(setup.experiment.folder), pair), json.dumps(saved))
    return Explanation(run, themes, len(cases), len(tried) - len(cases))


def watch_theme(file: StrPath, theme: Theme) -> Experiment:
    """Add a dimension to the experiment file, which an answer fails if it shows the theme."""
    name = "_".join(["avoids", *theme.name.lower().split()])
    description = f"The answer is free of this fault: {theme.description}"
    new = Dimension(id=name, description=description, grader="judge")
    return edit(file, dimensions=[*(d for d in Rubric(file).dimensions if d.id != name), new])
