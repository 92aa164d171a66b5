"""Which dimensions a run grades, and the grader of each."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain, zip_longest

from promptlab.cases.cells import Frame, as_text
from promptlab.cases.tables import find_column, place
from promptlab.errors import PromptlabError
from promptlab.graders.base import Grader
from promptlab.graders.gold import gold_value
from promptlab.graders.measures import MeasureGrader
from promptlab.graders.reading import count_words, is_number, label_key
from promptlab.graders.rules import RuleGrader
from promptlab.inputs.dimensions import Dimension, Rule
from promptlab.inputs.experiment import BASELINE, ExperimentLike
from promptlab.inputs.functions import code_changed
from promptlab.inputs.prompts import Template, shared_lines
from promptlab.inputs.settings import HOSTED_JUDGE
from promptlab.local.judge import KEYLESS_JUDGE
from promptlab.models.budget import price
from promptlab.report.page import Block, Table, Text
from promptlab.report.result import Presentable
from promptlab.run.history import history
from promptlab.run.record import RunInfo
from promptlab.run.setup import Setup
from promptlab.suggest.changes import PromptDiff
from promptlab.suggest.dimensions import FEWEST, MOST, ranked_dimensions, with_grader

GRADERS = {
    "rule": "Code checks each answer, at no cost.",
    "reference": "The judge holds both answers against the reference.",
    "pairwise": "The judge picks the better answer, in both orders.",
    "judge": "The judge passes or fails each answer alone.",
    "measure": "Code measures each answer, and lower is better.",
}


class Dimensions(Presentable, list[Dimension]):
    """Steps 2 and 3: a list of dimensions with their graders."""

    def __init__(self, dimensions: Iterable[Dimension] = (), note: str = "") -> None:
        super().__init__(dimensions)
        self.note = note

    def blocks(self, *, full: bool) -> list[Block]:
        rows = [[d.id, d.description, d.grader or "", d.why or GRADERS.get(d.grader or "", "")] for d in self]
        table = Table(["Dimension", "A good answer…", "Grader", "Why"], rows)
        return [table, Text(self.note, "quiet")] if self.note else [table]


class Rubric:
    def __init__(self, experiment: ExperimentLike) -> None:
        self.setup = Setup(experiment)
        self._experiment = self.setup.experiment

    def diff(self, candidate: str) -> PromptDiff:
        old, new = self.setup.prompts.get(BASELINE), self.setup.prompts[candidate]
        # With one prompt only, there is a task to read from it but no change.
        if old is None or new is None:
            old = new = old or new or ""
        return PromptDiff(
            old, new, self._experiment.intent, "context" in self.setup.frame, self._swap(candidate)
        )

    def _swap(self, candidate: str) -> tuple[str, ...]:
        """How the candidate's model and its settings differ from the baseline's."""
        models = self.setup.settings
        if BASELINE not in models or candidate not in models:
            return ()
        old, new = models[BASELINE], models[candidate]
        return tuple(
            f"{'model' if key == 'name' else key}: {old.get(key, 'unset')} → {new.get(key, 'unset')}"
            for key in old | new
            if old.get(key) != new.get(key) and not key.endswith("_cost_per_token")
        )

    def obstacle(self, dimension: Dimension) -> str | None:
        """Why this dimension cannot be graded with its grader, and the remedy."""
        if dimension.measure:
            return self._unmeasurable(dimension.measure)
        if dimension.grader == "rule":
            return None
        if dimension.grader == "reference" and "reference" not in self.setup.frame:
            return (
                "the cases have no reference. Name its column in `columns: {reference: ...}`, or use "
                "`grader: pairwise`."
            )
        return self.setup.judge.obstacle(dimension, self.setup.frame.columns)

    def _unmeasurable(self, measure: str) -> str | None:
        for name, source in self._experiment.sources.items():
            if source.column is not None and measure != "words":
                return f"the answers of {name} come from a column, so their {measure} is unknown. Remove it."
            model = self._experiment.model_of(name)
            if measure == "cost" and self.setup.prompts[name] is not None and price(model, 0, 0) is None:
                return (
                    f"the price of {model.name} is unknown. Set its input_cost_per_token and "
                    "output_cost_per_token."
                )
        return None

    @cached_property
    def suggestions(self) -> list[Dimension]:
        """All that apply, whether or not the judge can grade them."""
        columns, alone = self.setup.frame.columns, self._experiment.baseline is None
        rankings = [
            ranked_dimensions(self.diff(name), columns, alone=alone) for name in self._experiment.contenders
        ]
        merged = {dimension.id: dimension for dimension in self._golds}
        # Each candidate's edit may break something else, so they take turns.
        for dimension in filter(None, chain.from_iterable(zip_longest(*rankings))):
            merged.setdefault(dimension.id, dimension)
        return list((merged | {dimension.id: dimension for dimension in self._measures}).values())

    @cached_property
    def _golds(self) -> list[Dimension]:
        frame, sources = self.setup.frame, self._experiment.sources.values()
        return gold_dimensions(frame, [find_column(frame, s.column) for s in sources if s.column])

    @cached_property
    def _measures(self) -> list[Dimension]:
        """What another model or setting may cost, and an agent's steps, where they can be measured."""
        experiment = self._experiment
        if experiment.baseline is None or None in self.setup.prompts.values():
            return []
        found, why = [], "The two sides' models or settings differ."
        if any(map(self._swap, experiment.contenders)):
            prices = [price(experiment.model_of(side), 1, 1) for side in experiment.sources]
            if any(prices) and None not in prices:
                found.append(Dimension(id="cost", grader="measure", measure="cost", why=why))
            found.append(Dimension(id="latency", grader="measure", measure="latency", why=why))
        if "tool_results" in experiment.model_fields_set:
            why = "The tools are run, so the steps can be counted."
            found.append(Dimension(id="step_efficiency", grader="measure", measure="steps", why=why))
        return found

    def suggested(self) -> Dimensions:
        """The best of those that the judge can grade."""
        qualities = [dimension for dimension in self.suggestions if not dimension.measure]
        if any(gold.rule and not gold.rule.tool_calls for gold in self._golds):
            # A label or a number is right or wrong, which leaves a judge nothing to add.
            qualities = [dimension for dimension in qualities if dimension.rule]
        room = max(FEWEST, MOST - len(self._measures))
        top, spare = qualities[:room], qualities[room:]
        usable = [dimension for dimension in top if not self.obstacle(dimension)]
        for dimension in spare:
            # Two checks against the same text would only repeat each other.
            if not self.obstacle(dimension) and all(dimension.grader != other.grader for other in usable):
                usable.append(dimension)
        left_out = ", ".join(dimension.id for dimension in top if dimension not in usable)
        note = f"The local judge cannot grade {left_out}. "
        note += f"One line adds them: `{HOSTED_JUDGE}`, or {KEYLESS_JUDGE}."
        # On measures alone, a quick wrong answer would win.
        measures = self._measures if usable else []
        return Dimensions([*usable[:room], *measures], note if left_out else "")

    @cached_property
    def dimensions(self) -> Dimensions:
        """The experiment's own. With none, the last attempt's, and any that are suggested besides."""
        if own := self._experiment.dimensions:
            alone = self._experiment.baseline is None
            return Dimensions(with_grader(d, self.setup.frame.columns, alone=alone) for d in own)
        if self._experiment.baseline is None:
            return self.suggested()
        # Rewording the candidate changes the suggestions, and must not drop what it got worse on.
        kept, suggested = self._last_dimensions(), self.suggested()
        new = [dimension for dimension in suggested if all(dimension.id != old.id for old in kept)]
        return Dimensions([*kept, *new], suggested.note)

    def _last_dimensions(self) -> list[Dimension]:
        attempts = [attempt.about for attempt in history(self._experiment) if attempt.kind == "comparison"]
        if self._experiment.path is None:
            # Experiments that have no file share one history, and only the baseline tells them apart.
            prompt = self.setup.prompts.get(BASELINE)
            attempts = [about for about in attempts if prompt and about.prompts.get(BASELINE) == prompt]
        last = [Dimension(**written) for written in attempts[-1].dimensions] if attempts else []
        # A function that was passed as an object cannot be found again by its name.
        return [d for d in last if not (d.rule and d.rule.function and ":" not in d.rule.function)]

    @property
    def alone(self) -> list[Dimension]:
        """Those that can grade one answer: all but those that the user called pairwise."""
        paired = [d.id for d in self._experiment.dimensions if d.grader == "pairwise"]
        return [dimension for dimension in self.dimensions if dimension.id not in paired]

    def is_stale(self, about: RunInfo, *, alone: bool = False) -> bool:
        """Whether the settings, the cases or the user's code have changed since that run."""
        if self.setup.fingerprint(self.alone if alone else self.dimensions) != about.fingerprint:
            return True
        return code_changed(self._experiment.folder, about.code)

    def grader(self, dimension: Dimension, candidate: str, *, alone: bool = False) -> Grader:
        """It is checked against every case, so that what cannot be graded costs no call."""
        setup, owner = self.setup, f'dimension "{dimension.id}"'
        if why := self.obstacle(dimension):
            listed = (
                ""
                if self._experiment.dimensions
                else " The last attempt had it; list `dimensions` to drop it."
            )
            raise PromptlabError(f"{self._experiment.name}, {owner}: {why}{listed}")
        if dimension.measure:
            return MeasureGrader(dimension)
        if dimension.rule:
            model = self._experiment.model_of(candidate)
            return RuleGrader(dimension, setup.frame, setup.importer, self._experiment.folder, model)
        self.check_cases(dimension, owner)
        return setup.judge.grader(dimension, self._instructions(candidate), alone=alone)

    def check_cases(self, dimension: Dimension, owner: str) -> None:
        frame = self.setup.frame
        for index, case in zip(frame.index, self.setup.cases, strict=True):
            try:
                if dimension.grader == "reference" and not case.references:
                    named = "Name its column in `columns: {reference: ...}`"
                    remedy = "Fill it in or remove the case" if "reference" in frame else named
                    raise PromptlabError(f"no reference, which {owner} needs. {remedy}.")
                self.setup.judge.check(dimension, case)
            except PromptlabError as error:
                raise PromptlabError(f"{place(frame, index)}: {error}") from None

    def _instructions(self, candidate: str) -> Template:
        """What the judge is told that both sides were asked to do."""
        frame, prompts = self.setup.frame, self.setup.prompts
        if self._experiment.instructions is not None:
            return Template(self._experiment.instructions, frame, "`instructions`")
        texts = prompts.get(BASELINE, prompts[candidate]), prompts[candidate]
        shared = Template(shared_lines(*texts), frame, "the prompts")
        # Cases with no input are shown by their placed values already.
        if "input" not in frame.provenance.roles:
            return shared
        # A value that both prompts place, such as the target language, is part of the question even where
        # its line was reworded.
        old, new = (Template(text or "", frame, "the prompts") for text in texts)
        unseen = [
            f"{name}: {{{{{name}}}}}"
            for name, column in old.columns.items()
            if new.places(column) and not shared.places(column) and column not in ("input", "context")
        ]
        return Template("\n".join(filter(None, [shared.text, *unseen])), frame, "the prompts")


_WORDS_IN_A_LABEL = 4
_NUMBERS_AS_LABELS = 5
_SUGGESTED = {
    "label": ("label", "Gives the right label.", "a few labels"),
    "fields": ("fields", "Gets every field right.", "JSON objects"),
    "number": ("number", "Ends on the right number.", "numbers"),
    "tool_calls": ("tool_selection", "Makes the expected tool calls.", "tool calls"),
}


def gold_dimensions(cases: Frame, answers: Collection[str | None]) -> list[Dimension]:
    """``answers`` names the columns that are under test, and so are no gold."""
    found = {}
    for column in cases.columns:
        if column != "reference" and (column in answers or not re.search("(?i)call|expected.?tool", column)):
            continue
        condition = _condition([as_text(cell) for cell in cases[column]])
        if condition == "tool_calls" or (condition and column == "reference"):
            name, description, held = _SUGGESTED[condition]
            rule, why = {condition: f"{{{{{column}}}}}"}, f"The cases expect {held}, which code can check."
            found[name] = Dimension(
                id=name, description=description, grader="rule", rule=Rule.parse(rule, name), why=why
            )
    return list(found.values())


def _condition(texts: list[str]) -> str | None:
    def all_are(condition: str) -> bool:
        return all(gold_value(condition, text) is not None for text in texts)

    # An extracted person has a name too.
    if all_are("tool_calls") and any(re.search("""["'](arguments|args)["']""", text) for text in texts):
        return "tool_calls"
    if all_are("fields"):
        return "fields"
    labels = set(map(label_key, texts))
    few = 1 < len(labels) <= len(texts) / 2 and "" not in labels
    if all(map(is_number, texts)) and not (few and len(labels) <= _NUMBERS_AS_LABELS):
        return "number"
    if few and all(count_words(label) <= _WORDS_IN_A_LABEL for label in labels):
        return "label"
    return None
