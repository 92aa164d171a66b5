"""An experiment with its files read and checked. Building one makes no call."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import pandas as pd

from promptlab.cases.cells import filled
from promptlab.cases.chats import EXTRAS
from promptlab.cases.loading import read_cases
from promptlab.cases.roles import ROLES
from promptlab.cases.tables import find_column, place
from promptlab.errors import PromptlabError, listing
from promptlab.files import digest
from promptlab.graders.judge import ProbabilityJudge
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.experiment import BASELINE, ExperimentLike, as_experiment
from promptlab.inputs.forms import check_file, read_form
from promptlab.inputs.functions import Binding, Importer
from promptlab.inputs.prompts import (
    SAME_PROMPTS,
    Case,
    Template,
    case_list,
    in_units,
    placeholders,
    prompt_warnings,
)
from promptlab.inputs.settings import HOSTED_JUDGE, Model
from promptlab.local.judge import judge_for
from promptlab.local.sender import LocalSender
from promptlab.models import loop
from promptlab.models.budget import Budget, Spend
from promptlab.models.loop import Monitor
from promptlab.models.session import Session
from promptlab.run.engine import Engine
from promptlab.run.exchange import exchange_settings
from promptlab.run.record import Run, RunInfo
from promptlab.run.variants import ColumnSolver, Variant, build_variant

# These shape how replies are fetched, and not what they say.
_DELIVERY = {"timeout", "concurrency", "rpm", "tpm", "api_key_env"}
_ACTED_ON = re.compile("assert$|__(expected|prefix|suffix)|expected_(tools|outcome)")


class Setup:
    def __init__(self, experiment: ExperimentLike) -> None:
        self.experiment = experiment = as_experiment(experiment)
        self.judge = judge_for(experiment.judge_model)
        self.importer = Importer(experiment.folder)
        self.prompts = {name: source.prompt(experiment.folder) for name, source in experiment.sources.items()}
        self._placed = list(
            dict.fromkeys(n for text in self.prompts.values() for n in placeholders(text or ""))
        )
        # A dotted name is a column, or else a field of one.
        self._placed += [name.split(".")[0] for name in self._placed if "." in name]
        self._answers = [source.column for source in experiment.sources.values() if source.column]
        self.frame = read_cases(
            experiment.cases_source,
            experiment.columns,
            answers=self._answers,
            placed=self._placed,
            sample=experiment.sample,
            folder=experiment.folder,
        )
        self.spend = Spend()

    @cached_property
    def cases(self) -> list[Case]:
        """Each with the unit that it counts in."""
        exact = [d.rule.equals for d in self.experiment.dimensions if d.rule and d.rule.equals is not None]
        expected = [Template(text, self.frame, "the rule `equals`") for text in exact]
        used = [column for variant in self.variants.values() for column in variant.solver.columns]
        cases = case_list(self.frame, self._placed, expected)
        if self._drops_system:
            cases = [self._without_system(case) if case.system else case for case in cases]
        return in_units(cases, used, self.frame.provenance.roles.get("group"))

    def _without_system(self, case: Case) -> Case:
        """The judge must not see the old prompt, which would favour the side that still follows it."""
        case = replace(case, question=case.asked(system=False))
        if self.experiment.case_system != "drop":
            return case
        history, given = case.chat(system=False)
        return replace(case, history=history, row={**case.row, "input": given})

    @cached_property
    def _drops_system(self) -> bool:
        """Whether the cases' own system messages give way to the prompts."""
        prompts = {name: text for name, text in self.prompts.items() if text and text.strip()}
        if self.experiment.case_system or not prompts:
            return self.experiment.case_system == "drop"
        name = BASELINE if BASELINE in prompts else next(iter(prompts))
        known = Template(prompts[name], self.frame, f"the {name} prompt")
        for index, case in zip(self.frame.index, case_list(self.frame), strict=True):
            if case.system and case.system != known.system(case):
                raise PromptlabError(
                    f"{place(self.frame, index)}: the case has a system message of its own, which is not the "
                    "baseline's prompt. Set `case_system: drop` to send each side's prompt in its place, or "
                    "`case_system: keep` to send both."
                )
        return True

    @cached_property
    def _without_context(self) -> list[str]:
        """The sides whose prompt has no place for the context that the judge will see."""
        if "context" not in self.frame or not any(self.frame["context"]):
            return []
        prompts = {name: text for name, text in self.prompts.items() if text is not None}
        templates = {name: Template(text, self.frame, f"the {name} prompt") for name, text in prompts.items()}
        return [name for name, template in templates.items() if not template.places("context")]

    @property
    def _sends_context(self) -> bool:
        # Only where the sides agree: sending it for one of them would hide the edit that took it out.
        return len(self._without_context) == len(self.settings) > 1

    @cached_property
    def variants(self) -> dict[str, Variant]:
        return {name: self.variant(name, name, self.prompts[name]) for name in self.experiment.sources}

    def variant(self, name: str, side: str, prompt: str | None) -> Variant:
        """That side of the experiment, under this name and with this prompt."""
        if name == side and prompt is not None:
            self._check_prompt(side, prompt)
        template = None if prompt is None else self._template(name, side, prompt)
        return build_variant(name, side, template, self.experiment, self.frame, self.importer)

    def _template(self, name: str, side: str, prompt: str) -> Template:
        template = Template(prompt, self.frame, f"the {name} prompt")
        template.sends_context = self._sends_context and not template.places("context")
        template.keeps_system = not self._drops_system or not (self.prompts[side] or "").strip()
        return template

    def _check_prompt(self, side: str, prompt: str) -> None:
        file = self.experiment.sources[side].file
        if file and not prompt.strip():
            raise PromptlabError(
                f'{file}: the {side} prompt is empty. Write it, or use {{text: ""}} for no prompt.'
            )
        form = read_form(prompt, str(file or f"the {side} prompt"), strict=True)
        if file:
            check_file(file, prompt)
        if side != BASELINE and side in self._without_context and not self._sends_context:
            raise PromptlabError(
                f"The cases have a context that the {side} prompt does not place. Add {{{{context}}}}, or "
                'set `columns: {context: ""}` if answers are not to be judged by it.'
            )
        offered = {str(settings.get("tools")) for settings in self.settings.values()}
        if len(offered) > 1 and "tools" in self.frame.provenance.roles:
            raise PromptlabError(
                "The sides have different `tools`, which the cases' own would replace. To compare the "
                'sides\' tools, set `columns: {tools: ""}`.'
            )
        baseline = self.prompts.get(BASELINE)
        same_model = baseline is not None and self.settings[BASELINE] == self.settings[side]
        theirs = read_form(baseline or "")
        if same_model and "text" not in (form.kind, theirs.kind) and theirs.settings != form.settings:
            raise PromptlabError(
                f"The {side} prompt's file changes the model's settings, which are not read from there. "
                "Give each side its own `model`."
            )

    def first_requests(self, case: Case) -> dict[str, dict[str, Any]]:
        """What each side with a prompt is sent for this case."""
        requests = {}
        for name, settings in self.settings.items():
            messages = self._template(name, name, self.prompts[name] or "").messages(case)
            tools = list(case.tools) or settings.get("tools")
            requests[name] = {"messages": messages} | ({"tools": tools} if tools else {})
        return requests

    @cached_property
    def unused_columns(self) -> list[str]:
        """Those that reach no side and no grader. They can still slice the results."""
        experiment, frame = self.experiment, self.frame
        rules = [dimension.rule for dimension in experiment.dimensions if dimension.rule]
        names = [*self._answers, *placeholders(f"{experiment.instructions} {[r.written() for r in rules]}")]
        used = {*ROLES, *frame.provenance.read, *frame.provenance.roles.values()}
        if not self.settings:
            used -= {frame.provenance.roles.get(role) for role in EXTRAS}
        used |= {column for name in names if (column := find_column(frame, name))}
        used |= {column for variant in self.variants.values() for column in variant.solver.columns}
        for function in filter(None, (rule.function for rule in rules)):
            used |= set(Binding(self.importer.find(function, "a rule"), frame, "a rule", checks=True).columns)
        if "reference" in self._answers:
            used.add("original_reference")
        return [name for name in frame.columns if name not in used and any(map(filled, frame[name]))]

    @cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The model of each side that has a prompt, with the settings that shape its answers."""
        prompted = [name for name, prompt in self.prompts.items() if prompt is not None]
        return {name: _recorded(self.experiment.model_of(name)) for name in prompted}

    @property
    def notes(self) -> list[str]:
        notes = list(prompt_warnings(self.prompts, self.frame))
        if len(set(map(digest, self.settings.values()))) > 1:
            notes = [note for note in notes if note != SAME_PROMPTS]
        if self._sends_context:
            notes.append("No prompt places {{context}}, so the context is sent before each question.")
        elif self._without_context == [BASELINE]:
            notes.append("The baseline prompt does not place {{context}}, so it answers without the context.")
        # Other tools act on these columns, so their users will expect the same here.
        expected = [name for name in self.frame.columns if _ACTED_ON.match(name)]
        if expected and (unused := [name for name in expected if name in self.unused_columns]):
            notes.append(f"Unused columns: {listing(unused)}. Only the experiment's dimensions are checked.")
        return notes

    def call[T](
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
        if self.experiment.user_model:
            models = [*models, self.experiment.user_model]

        async def in_session() -> T:
            folder = self.experiment.folder
            session = Session(
                folder, models, monitor, budget, dask, refresh=refresh, local=LocalSender(folder, monitor)
            )
            async with session:
                if isinstance(self.judge, ProbabilityJudge) and any(m is self.judge.model for m in models):
                    await self.judge.probe(session)
                return await work(session)

        with loop.watching(progress) as monitor:
            self.spend = monitor.spend
            return loop.run(in_session(), monitor)

    def writer(self, what: str) -> Model:
        """The model that writes cases, themes and prompts."""
        if not self.judge.writes:
            raise PromptlabError(
                f"The local judge cannot write {what}. Set a judge such as `{HOSTED_JUDGE}`."
            )
        return self.judge.model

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
        sent = [experiment.case_system, *(self.frame.provenance.roles.get(role) for role in EXTRAS)]
        parts = [self.prompts, sources, self.settings, experiment.repeats, rows, sent]
        answers = digest([*parts, *exchange_settings(experiment)])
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
