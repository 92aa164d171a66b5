"""An experiment with its files read and checked. Building one makes no call."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.files import digest
from promptlab.graders import keyless
from promptlab.graders.entailment import NotEnglish
from promptlab.graders.grading import Grader
from promptlab.inputs.cases import load_cases
from promptlab.inputs.comparisons import load_labels
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.experiment import BASELINE, ExperimentLike, as_experiment
from promptlab.inputs.functions import Importer
from promptlab.inputs.pitfalls import prompt_warnings
from promptlab.inputs.prompts import Case, case_list, placeholders
from promptlab.inputs.settings import Model
from promptlab.inputs.suggestions import MOST, ranked_dimensions, with_grader
from promptlab.inputs.tables import place
from promptlab.models.budget import Budget
from promptlab.models.loop import Monitor
from promptlab.models.session import Session
from promptlab.results.about import About
from promptlab.results.labels import check_labels
from promptlab.results.steps import Dimensions, PromptDiff

# These shape how replies are fetched, and not what they say.
_DELIVERY = {"timeout", "concurrency", "rpm", "tpm", "api_key_env"}


class Study:
    def __init__(self, experiment: ExperimentLike) -> None:
        self.experiment = as_experiment(experiment)
        self.judge = self.experiment.judge_model
        self.importer = Importer(self.experiment.folder)
        self.prompts = {
            name: source.prompt(self.experiment.folder) for name, source in self.experiment.sources.items()
        }
        self._placed = list(
            dict.fromkeys(name for prompt in self.prompts.values() for name in placeholders(prompt or ""))
        )
        answers = [source.column for source in self.experiment.sources.values() if source.column]
        self.frame = load_cases(
            self.experiment.cases_source, self.experiment.columns, answers=answers, placed=self._placed
        )

    @cached_property
    def cases(self) -> list[Case]:
        return case_list(self.frame, self._placed)

    def candidate(self, name: str | None = None) -> str:
        """The named candidate, or the only one."""
        rivals = list(self.experiment.rivals)
        if name is None and len(rivals) > 1:
            hint = did_you_mean("", rivals)
            raise PromptlabError(f"{self.experiment.name} has several candidates, and this needs one. {hint}")
        if name is not None and name not in rivals:
            raise PromptlabError(
                f'{self.experiment.name} has no candidate "{name}". {did_you_mean(name, rivals)}'
            )
        return name or rivals[0]

    def diff(self, candidate: str | None = None) -> PromptDiff:
        old, new = (
            self.prompts.get(BASELINE),
            self.prompts[self.candidate(candidate or next(iter(self.experiment.rivals)))],
        )
        # With one prompt only, there is a task to read from it but no change.
        if old is None or new is None:
            old = new = old or new or ""
        return PromptDiff(old, new, self.experiment.intent, "context" in self.frame)

    def obstacle(self, dimension: Dimension) -> str | None:
        """Why this dimension cannot be graded with its grader, and the remedy."""
        if dimension.grader == "reference" and "reference" not in self.frame:
            return (
                "the cases have no reference. Name its column in `columns: {reference: ...}`, or use "
                "`grader: pairwise`."
            )
        if self.judge.local and (why := keyless.refusal(dimension, self.frame.columns)):
            return f"{why}. Set a judge such as `{keyless.HOSTED_JUDGE}`."
        return None

    @cached_property
    def suggestions(self) -> list[Dimension]:
        """All that apply, whether or not the judge can grade them."""
        rankings = [ranked_dimensions(self.diff(name), self.frame.columns) for name in self.experiment.rivals]
        merged: dict[str, Dimension] = {}
        # Each candidate's edit may break something else, so they take turns.
        for dimension in filter(None, chain.from_iterable(zip_longest(*rankings))):
            merged.setdefault(dimension.id, dimension)
        return list(merged.values())

    def suggested(self) -> Dimensions:
        """The best of those that the judge can grade."""
        top = self.suggestions[:MOST]
        usable = [dimension for dimension in top if not self.obstacle(dimension)]
        # Two checks against the same text would only repeat each other.
        spare = [
            d
            for d in self.suggestions[MOST:]
            if not self.obstacle(d) and d.grader not in {u.grader for u in usable}
        ]
        left_out = ", ".join(dimension.id for dimension in top if dimension not in usable)
        note = (
            f"The local judge cannot grade {left_out}. One line adds them: `{keyless.HOSTED_JUDGE}`."
            if left_out
            else ""
        )
        return Dimensions([*usable, *{d.grader: d for d in reversed(spare)}.values()][:MOST], note)

    @cached_property
    def dimensions(self) -> Dimensions:
        """The experiment's own, or else the suggested ones, each with its grader."""
        own = self.experiment.dimensions
        return (
            Dimensions(with_grader(dimension, self.frame.columns) for dimension in own)
            if own
            else self.suggested()
        )

    def graders(self, only: str | None = None) -> list[Grader]:
        name, chosen = self.experiment.name, [d for d in self.dimensions if only in (None, d.id)]
        if self.experiment.baseline is None:
            raise PromptlabError(
                f"{name}: a comparison needs a `baseline`. Add one, or run this file with `promptlab gate`."
            )
        if not chosen:
            hint = (
                f'no dimension "{only}". {did_you_mean(only, [d.id for d in self.dimensions])}'
                if only
                else self.dimensions.note
            )
            raise PromptlabError(f"{name}: {hint}")
        for dimension in chosen:
            if why := self.obstacle(dimension):
                raise PromptlabError(f'{name}, dimension "{dimension.id}": {why}')
            if dimension.grader == "reference" or (self.judge.local and not dimension.rule):
                self.require(
                    "reference" if dimension.grader == "reference" else "context",
                    f'dimension "{dimension.id}"',
                )
        return [
            Grader(dimension, self.judge, self.frame, self.importer, self.experiment.folder)
            for dimension in chosen
        ]

    def require(self, role: str, owner: str) -> None:
        """Check that every case has a reference or a context, which the judge can read."""
        for index, case in zip(self.frame.index, self.cases, strict=True):
            if not (case.references if role == "reference" else case.context):
                remedy = (
                    "Fill it in or remove the case"
                    if role in self.frame
                    else f"Name its column in `columns: {{{role}: ...}}`"
                )
                raise PromptlabError(f"{place(self.frame, index)}: no {role}, which {owner} needs. {remedy}.")
            if self.judge.local:
                try:
                    keyless.check_for(case, "Yes.", against_reference=role == "reference")
                except NotEnglish as error:
                    raise PromptlabError(f"{place(self.frame, index)}: {error}") from None

    def labels(self) -> pd.DataFrame | None:
        if not self.experiment.labels_path.exists():
            return None
        labels = load_labels(self.experiment.labels_path)
        if len(self.experiment.rivals) == 1:
            check_labels(labels, (BASELINE, self.candidate()))
        return labels

    @property
    def notes(self) -> list[str]:
        return list(prompt_warnings(self.prompts, self.frame))

    def models(self, *, judged: bool) -> list[Model]:
        prompted = any(prompt is not None for prompt in self.prompts.values())
        return [self.experiment.model] * prompted + [self.judge] * judged

    def session(self, models: Sequence[Model], monitor: Monitor, dask: Any = None) -> Session:
        budget = Budget(self.experiment.max_calls, self.experiment.max_cost)
        return Session(self.experiment.folder, models, monitor, budget, dask)

    @cached_property
    def answers_fingerprint(self) -> str:
        """A hash of all that the answers depend on."""
        sources = {
            name: str(source)
            for name, source in self.experiment.sources.items()
            if self.prompts[name] is None
        }
        model = self.experiment.model.model_dump(exclude=_DELIVERY)
        return digest(
            [self.prompts, sources, model, self.experiment.repeats, [case.row for case in self.cases]]
        )

    @property
    def fingerprint(self) -> str:
        """A hash of all that a comparison depends on."""
        dimensions = [dimension.model_dump(exclude={"why"}) for dimension in self.dimensions]
        experiment = self.experiment
        return digest(
            [
                self.answers_fingerprint,
                dimensions,
                self.judge.model_dump(exclude=_DELIVERY),
                experiment.instructions,
                experiment.held_back,
            ]
        )

    def about(self, monitor: Monitor, *, judged: bool, **more: Any) -> About:
        prompts = {name: prompt for name, prompt in self.prompts.items() if prompt is not None}
        return About(
            experiment=self.experiment.name,
            intent=self.experiment.intent,
            sources={name: str(source) for name, source in self.experiment.sources.items()},
            prompts=self.prompts,
            prompt_hashes={name: digest(prompt) for name, prompt in prompts.items()},
            model=_recorded(self.experiment.model) if prompts else None,
            judge=_recorded(self.judge) if judged else None,
            columns=self.frame.attrs["roles"],
            spend=asdict(monitor.spend),
            **more,
        )


def _recorded(model: Model) -> dict[str, Any]:
    return {key: value for key, value in model.written().items() if key not in (*_DELIVERY, "extra_headers")}
