"""An experiment with its files read and checked. Building one makes no call."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd

from promptlab.cases.loading import read_cases
from promptlab.errors import PromptlabError
from promptlab.files import digest
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.experiment import ExperimentLike, as_experiment
from promptlab.inputs.functions import Importer
from promptlab.inputs.prompts import Case, Template, case_list, in_units, placeholders, prompt_warnings
from promptlab.inputs.settings import Model
from promptlab.local.judge import judge_for
from promptlab.local.sender import LocalSender
from promptlab.models import loop
from promptlab.models.budget import Budget, Spend
from promptlab.models.loop import Monitor
from promptlab.models.session import Session
from promptlab.run.engine import Engine
from promptlab.run.record import Run, RunInfo
from promptlab.run.variants import ColumnSolver, Variant, build_variant

T = TypeVar("T")

# These shape how replies are fetched, and not what they say.
_DELIVERY = {"timeout", "concurrency", "rpm", "tpm", "api_key_env"}


class Setup:
    def __init__(self, experiment: ExperimentLike) -> None:
        self.experiment = experiment = as_experiment(experiment)
        self.judge = judge_for(experiment.judge_model)
        self.importer = Importer(experiment.folder)
        self.prompts = {name: source.prompt(experiment.folder) for name, source in experiment.sources.items()}
        self._placed = placeholders("\n".join(filter(None, self.prompts.values())))
        answers = [source.column for source in experiment.sources.values() if source.column]
        self.frame = read_cases(
            experiment.cases_source, experiment.columns, answers=answers, placed=self._placed
        )
        self.spend = Spend()

    @cached_property
    def cases(self) -> list[Case]:
        """Each with the unit that it counts in."""
        exact = [d.rule.equals for d in self.experiment.dimensions if d.rule and d.rule.equals is not None]
        expected = [Template(text, self.frame, "the rule `equals`") for text in exact]
        used = [column for variant in self.variants.values() for column in variant.solver.columns]
        return in_units(
            case_list(self.frame, self._placed, expected), used, self.frame.provenance.roles.get("group")
        )

    @cached_property
    def variants(self) -> dict[str, Variant]:
        return {name: self.variant(name, name, self.prompts[name]) for name in self.experiment.sources}

    def variant(self, name: str, side: str, prompt: str | None) -> Variant:
        """That side of the experiment, under this name and with this prompt."""
        source = self.experiment.sources[side]
        if name == side and source.file and not (prompt or "").strip():
            raise PromptlabError(
                f'{source.file}: the {name} prompt is empty. Write it, or use {{text: ""}} for no prompt.'
            )
        template = None if prompt is None else Template(prompt, self.frame, f"the {name} prompt")
        return build_variant(name, side, template, self.experiment, self.frame, self.importer)

    @cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The model of each side that has a prompt, with the settings that shape its answers."""
        prompted = [name for name, prompt in self.prompts.items() if prompt is not None]
        return {name: _recorded(self.experiment.model_of(name)) for name in prompted}

    @property
    def notes(self) -> list[str]:
        return list(prompt_warnings(self.prompts, self.frame))

    def call(
        self,
        work: Callable[[Session], Awaitable[T]],
        models: Sequence[Model],
        progress: bool | Monitor = False,
        dask: Any = None,
        *,
        refresh: bool = False,
    ) -> T:
        """Do work that calls these models, within the experiment's budget, and wait for it."""
        budget = Budget(self.experiment.max_calls, self.experiment.max_cost)

        async def in_session() -> T:
            session = Session(
                self.experiment.folder, models, monitor, budget, dask, refresh=refresh, local=LocalSender()
            )
            async with session:
                return await work(session)

        with loop.watching(progress) as monitor:
            self.spend = monitor.spend
            return loop.run(in_session(), monitor)

    def models(self, engine: Engine) -> list[Model]:
        answering = [variant.model for variant in engine.variants if variant.model]
        return [*answering, self.judge.model] if engine.judged else answering

    def fingerprint(self, dimensions: Sequence[Dimension] = ()) -> str:
        """A hash of the settings that the answers depend on, and with dimensions, their verdicts."""
        experiment = self.experiment
        sources = {
            name: str(source) for name, source in experiment.sources.items() if self.prompts[name] is None
        }
        rows = [case.row for case in case_list(self.frame)]
        answers = digest([self.prompts, sources, self.settings, experiment.repeats, rows])
        if not dimensions:
            return answers
        criteria = [dimension.model_dump(exclude={"why"}) for dimension in dimensions]
        judge = self.judge.model.model_dump(exclude=_DELIVERY)
        group = self.frame.provenance.roles.get("group")
        return digest([answers, criteria, judge, experiment.instructions, experiment.held_back, group])

    def record(self, engine: Engine, dimensions: Sequence[Dimension], **about: Any) -> Run:
        """What the engine found, with the record of how."""
        experiment, outputs = self.experiment, engine.answers()
        prompts = {name: prompt for name, prompt in self.prompts.items() if prompt is not None}
        info = RunInfo(
            experiment=experiment.name,
            fingerprint=self.fingerprint(dimensions),
            code=self.importer.code(),
            intent=experiment.intent,
            sources={name: str(source) for name, source in experiment.sources.items()},
            answer_columns=[v.solver.column for v in engine.variants if isinstance(v.solver, ColumnSolver)],
            prompts=self.prompts,
            prompt_hashes={name: digest(prompt) for name, prompt in prompts.items()},
            models=self.settings,
            judge=_recorded(self.judge.model) if engine.judged else None,
            dimensions=[dimension.written() for dimension in dimensions],
            columns=self.frame.provenance.roles,
            spend=asdict(self.spend),
            **about,
        )
        notes = [*info.notes, *self.notes, *_truncation(outputs)]
        return Run(self.frame, outputs, engine.scores(), replace(info, notes=notes))


def _recorded(model: Model) -> dict[str, Any]:
    return {key: value for key, value in model.written().items() if key not in (*_DELIVERY, "extra_headers")}


def _truncation(outputs: pd.DataFrame) -> list[str]:
    cut = outputs["truncated"].groupby(outputs["variant"], sort=False).sum()
    if sides := ", ".join(f"{name} {n:,}" for name, n in cut.items() if n):
        return [f"Some answers reached the model's max_tokens, and were graded as far as they go: {sides}."]
    return []
