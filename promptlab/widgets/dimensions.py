"""Steps 2 and 3: ticking, editing, adding and removing dimensions, and choosing each one's grader."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any, get_args

import ipywidgets as w

from promptlab import Dimension, PromptlabError, save_dimensions, saved_dimensions, suggest_dimensions
from promptlab.inputs.dimensions import GOLD, Measure, Rule
from promptlab.models.loop import Monitor
from promptlab.report.page import Facts, Text, count
from promptlab.run.rubric import GRADERS, Rubric
from promptlab.suggest.dimensions import FEWEST, MOST, recommended_grader, with_grader, word_limit_text
from promptlab.widgets.bench import Bench, BenchPanel
from promptlab.widgets.jobs import Job
from promptlab.widgets.models import ModelPanel
from promptlab.widgets.parts import Field, View, as_typed, check_box, number_in, row, text_box, visible
from promptlab.widgets.wording import with_controls

_EXAMPLES = {
    "max_words": "60",
    "max_chars": "400",
    "contains": 'refund, or several: ["refund", "days"]',
    "not_contains": 'sorry, or several: ["sorry", "unfortunately"]',
    "regex": r"\d+ days",
    "equals": "{{reference}}",
    "json": "true",
    "json_schema": 'schema.json, or {"type": "object"}',
    "function": "checks:is_polite",
    **dict.fromkeys(["label", "fields", "number"], "{{reference}}"),
    "tolerance": "0.01",
    "tool_calls": "{{calls}}",
}
_STRUCTURED = {"contains": "[", "not_contains": "[", "json_schema": "{"}
_HINT = "Keys stay in the environment. ★ marks the recommended grader."
# The settings that each grader uses. The file may hold no other.
_USES = {
    "rule": ["rule", "required", "min_pass_rate"],
    "reference": ["min_pass_rate"],
    "pairwise": [],
    "judge": ["required", "min_pass_rate"],
}


def current(bench: Bench) -> list[Dimension]:
    """The dimensions as the files have them now, so that an edit never undoes one made elsewhere."""
    return list(Rubric(bench.path).dimensions)


def store(bench: Bench, dimensions: Iterable[Dimension]) -> None:
    if not (entries := [dimension.written() for dimension in dimensions]):
        raise PromptlabError("Keep at least one dimension. Tick or add another first.")
    if bench.experiment.baseline is None:
        # Named in the file, the pairwise grader would keep a dimension out of a scoring.
        named = [d.id for d in bench.experiment.dimensions if d.grader == "pairwise"]
        for entry in entries:
            if entry.get("grader") == "pairwise" and entry["id"] not in named:
                del entry["grader"]
    bench.edit(dimensions=entries)


def change(bench: Bench, name: str, **changes: Any) -> None:
    """Set keys of one dimension; None removes one."""

    def changed(dimension: Dimension) -> Dimension:
        keys = dimension.written() | changes
        return Dimension(**{key: value for key, value in keys.items() if value is not None})

    store(bench, [changed(d) if d.id == name else d for d in current(bench)])


class _DimensionRow(w.VBox):  # type: ignore[misc]
    def __init__(self, panel: DimensionPanel, name: str) -> None:
        self.ticked = Field(panel, "", check_box(""), partial(panel.tick, name))
        self.name = Field(panel, "", text_box(tooltip="Its name"), partial(panel.rename, name), 190)
        sentence = text_box(tooltip="A good answer…")
        self.description = Field(
            panel, "", sentence, lambda text: change(panel.bench, name, description=text), 280, grow=True
        )
        self.why = View(margin="0 0 0 36px")
        remove = panel.button("Remove", partial(panel.remove, name))
        super().__init__([row(self.ticked, self.name, self.description, remove, middle=True), self.why])
        self.add_class("pl-item")

    def mirror(self, dimension: Dimension, chosen: bool, obstacle: str | None) -> None:
        self.ticked.mirror(chosen)
        self.name.mirror(dimension.id)
        self.description.mirror(dimension.description)
        self.ticked.widget.disabled = bool(obstacle) and not chosen
        self.name.widget.disabled = not chosen
        self.description.widget.disabled = not chosen
        why = [Text(dimension.why or "Your own.", "quiet")]
        if obstacle and (chosen or dimension.measure):
            why.append(Text(f"It cannot be graded: {obstacle}", "warning" if chosen else "quiet"))
        elif obstacle:
            why.append(Text("It needs another model in “Judge”.", "quiet"))
        self.why.show(*why)


class DimensionPanel(BenchPanel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.rows: dict[str, _DimensionRow] = {}
        self._offered: dict[str, Dimension] = {}
        self._unticked: dict[str, Dimension] = {}
        self._removed: set[str] = set()
        self._list, self._nudge = w.VBox(), View()
        self.new_name = w.Text(placeholder="no_promises")
        self.new_description = w.Text(placeholder="Makes no promise outside the policy.")
        self.add_button = self.button("Add", self._add)
        self.measure = w.Dropdown(options=["", *get_args(Measure)])
        self.measure.observe(lambda _: self.attempt_to(self._add_measure), "value")
        self.job = Job(self, {"Tailor with the judge": self._tailor})
        (self.tailor,) = self.job.buttons
        self.tailor.tooltip = "One call to the judge."
        adding = row(
            Field(self, "New dimension", self.new_name, width=224),
            Field(self, "A good answer…", self.new_description, width=280, grow=True),
            self.add_button,
            Field(self, "Or add a measure", self.measure, width=130),
        )
        keep = self.button("Save these for other experiments", self._keep)
        self.lay_out(self._nudge, self._list, adding, row(self.tailor, keep, self.job.status, middle=True))

    def refresh(self) -> None:
        if (rubric := self.bench.rubric) is None:
            self._nudge.show(*self.bench.trouble)
            return
        chosen = {dimension.id: dimension for dimension in rubric.dimensions}
        library = [
            d.model_copy(update={"why": "You saved it from another experiment."}) for d in saved_dimensions()
        ]
        # A suggestion that was renamed is known by its sentence.
        sentences = {dimension.description for dimension in chosen.values() if dimension.description}
        spare = {
            d.id: d
            for d in [*rubric.suggestions, *library, *self._unticked.values()]
            if d.id not in self._removed and d.description not in sentences
        }
        self._offered = {
            name: with_grader(d, rubric.setup.frame.columns) for name, d in (chosen | spare | chosen).items()
        }
        # Rows keep their place, so that none jumps from under the pointer.
        order = dict.fromkeys([*(name for name in self.rows if name in self._offered), *self._offered])
        self.rows = {name: self.rows.get(name) or _DimensionRow(self, name) for name in order}
        for name, line in self.rows.items():
            line.mirror(self._offered[name], name in chosen, rubric.obstacle(self._offered[name]))
        self._list.children = list(self.rows.values())
        self._nudge.show(_advice(len(chosen)))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The boxes have no static form, so a table stands in for them."""
        table = self.bench.rubric.dimensions._repr_html_() if self.bench.rubric else ""
        return super()._repr_mimebundle_(**options) | {"text/html": table}

    def tick(self, name: str, ticked: bool) -> None:
        self._unticked[name] = self._offered[name]
        wanted = [d for d in current(self.bench) if d.id != name]
        if ticked:
            wanted.append(self._offered[name])
        try:
            store(self.bench, wanted)
        except PromptlabError:
            self.rows[name].ticked.widget.value = not ticked
            raise

    def rename(self, name: str, new: str) -> None:
        change(self.bench, name, id=new.strip())
        self._unticked.pop(name, None)

    def _add_measure(self) -> None:
        if measure := self.measure.value:
            self.measure.value = ""
            others = [dimension for dimension in current(self.bench) if dimension.id != measure]
            store(self.bench, [*others, Dimension(id=measure, measure=measure)])

    def remove(self, name: str) -> None:
        store(self.bench, [d for d in current(self.bench) if d.id != name])
        self._removed.add(name)
        self.refresh()

    def _add(self) -> None:
        if not (name := self.new_name.value.strip()):
            raise PromptlabError("Give the new dimension a short name.")
        if not self.new_description.value.strip():
            raise PromptlabError("Under “A good answer…”, say in a sentence what one does.")
        store(self.bench, [*current(self.bench), Dimension(id=name, description=self.new_description.value)])
        self.new_name.value = self.new_description.value = ""

    def _tailor(self, _: Monitor) -> None:
        found = suggest_dimensions(self.bench.path, tailor=True)
        rubric = Rubric(self.bench.path)
        self._unticked |= {dimension.id: dimension for dimension in rubric.dimensions}
        # Once dimensions are in the file or have been run, dropping one could hide a loss.
        fixed = rubric.setup.experiment.dimensions or self.bench.comparison
        kept = {d.id: d for d in rubric.dimensions} if fixed else {}
        for dimension in found:
            if dimension.id not in kept or kept[dimension.id] in rubric.suggestions:
                kept[dimension.id] = dimension
        store(self.bench, kept.values())

    def _keep(self) -> None:
        path = save_dimensions(current(self.bench))
        self.message.show(Text(f"Saved in {path}. Every workbench now offers them.", "quiet"))


def _advice(n: int) -> Text:
    ticked = f"{count(n, 'dimension')} ticked."
    aim = f"{ticked} Aim for {FEWEST} to {MOST}:"
    if n < FEWEST:
        return Text(f"{aim} add what the change might break.", "warning")
    if n > MOST:
        return Text(f"{aim} each one costs calls, and raises the bar for the others.", "warning")
    return Text(f"{ticked} {FEWEST} to {MOST} is a good number.", "quiet")


class _GraderRow(w.VBox):  # type: ignore[misc]
    def __init__(self, panel: BenchPanel, name: str) -> None:
        self._change = partial(change, panel.bench, name)
        # Settings that the grader does not use wait here for a switch back.
        self._kept: dict[str, Any] = {}
        self._first_condition = False
        self.buttons = {grader: panel.button(grader, partial(self._pick, grader)) for grader in _USES}
        conditions = w.Dropdown(options=Rule.key_names())
        self.condition = Field(panel, "Condition", conditions, lambda _: self._show_condition(), 160)
        self.setting = Field(panel, "Value; empty removes it", text_box(), self._set_condition, grow=True)
        self.floor = Field(panel, "Lowest pass rate, in %", text_box("none"), self._set_floor, 160)
        box = check_box("Required: one new failure is a WORSE")
        self.required = Field(panel, "", box, lambda required: self._change(required=required))
        self._title, self._note = View(flex="1 1 260px"), View()
        self._form = row(self.condition, self.setting)
        heading = row(self._title, *self.buttons.values(), middle=True)
        super().__init__([heading, self._note, self._form, row(self.floor, self.required)])
        self.add_class("pl-item")

    @property
    def _rule(self) -> dict[str, Any]:
        return self._kept.get("rule") or {}

    def mirror(self, dimension: Dimension, rubric: Rubric) -> None:
        self._dimension = dimension
        uses = _USES.get(dimension.grader or "", [])
        self._kept |= {key: dimension.written().get(key) for key in uses}
        if dimension.rule:
            self._first_condition = False
        blocked = {
            g: why for g in _USES if (why := rubric.obstacle(dimension.model_copy(update={"grader": g})))
        }
        recommended = recommended_grader(dimension, rubric.setup.frame.columns)
        for grader, button in self.buttons.items():
            button.description = f"{grader} ★" if grader == recommended else grader
            button.button_style = "primary" if grader == dimension.grader else ""
            button.disabled = grader in blocked
            button.tooltip = with_controls(blocked.get(grader, GRADERS[grader]))
            visible(button, not dimension.measure)
        self._title.show(Facts([(dimension.id, dimension.description or dimension.measure or "")]))
        self.obstacles = list(blocked.values())
        if self._rule and self.condition.known not in self._rule:
            self.condition.mirror(next(iter(self._rule)))
        self._show_condition()
        self.required.mirror(dimension.required)
        self.floor.mirror(as_typed(dimension.min_pass_rate, 100))
        visible(self.floor, "min_pass_rate" in uses)
        visible(self.required, "required" in uses)
        self._describe()

    def _describe(self) -> None:
        grader = self._dimension.grader or "pairwise"
        words = [GRADERS[grader]]
        if self._rule and not self._dimension.rule:
            words.append("Its rule is kept aside until the kernel restarts:")
        words += [f"{key}: {_shown(value)}." for key, value in self._rule.items()]
        notes = [Text(" ".join(words), "quiet")]
        if self._first_condition:
            notes.append(Text(f"Give the rule a condition. Until then, the grader is {grader}.", "warning"))
        self._note.show(*notes)
        visible(self._form, self._dimension.rule or self._first_condition)

    def _pick(self, grader: str) -> None:
        self._first_condition = grader == "rule" and not self._rule
        if self._first_condition:
            self._describe()
        else:
            settings = {key: self._kept.get(key) if key in _USES[grader] else None for key in _USES["rule"]}
            self._change(grader=grader, **settings)

    def _set_floor(self, text: str) -> None:
        percent = number_in(text)
        # 0.9 is meant as 90%, and as 0.9% it would let everything through.
        if percent is not None and not 1 < percent <= 100:
            raise PromptlabError("give a percentage above 1 and up to 100, such as 90.")
        self._change(min_pass_rate=percent and round(percent / 100, 9))

    def _show_condition(self) -> None:
        key = self.condition.value
        self.setting.widget.placeholder = _EXAMPLES.get(key, "")
        self.setting.mirror(_shown(self._rule[key]) if key in self._rule else "")

    def _set_condition(self, text: str) -> None:
        key = self.condition.value
        try:
            value = json.loads(text) if text[:1] == _STRUCTURED.get(key) else text or None
        except ValueError as error:
            raise PromptlabError(f"this is not valid JSON ({error}). Correct it.") from None
        # A rule has one gold answer and cannot be empty, so a new one has to replace the old.
        replaced = (
            dict.fromkeys([*GOLD, "tolerance"]) if value and key in GOLD and key not in self._rule else {}
        )
        rule = Rule.parse(self._rule | replaced | {key: value}, "Rule")
        # A description that only restates the limit must not contradict the new one.
        description = self._dimension.description
        if rule.max_words and description == word_limit_text(self._rule.get("max_words")):
            description = word_limit_text(rule.max_words)
        self._change(grader="rule", rule=rule.written(), description=description)


class GraderPanel(BenchPanel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.rows: dict[str, _GraderRow] = {}
        self._list, self._hint = w.VBox(), View()
        self.lay_out(bench.panel(ModelPanel), self._hint, self._list)

    def refresh(self) -> None:
        self._hint.show(*self.bench.trouble)
        if rubric := self.bench.rubric:
            for dimension in rubric.dimensions:
                if dimension.id not in self.rows:
                    self.rows[dimension.id] = _GraderRow(self, dimension.id)
                self.rows[dimension.id].mirror(dimension, rubric)
            self._list.children = [self.rows[dimension.id] for dimension in rubric.dimensions]
            reasons = dict.fromkeys(why for line in self._list.children for why in line.obstacles)
            self._hint.show(
                *(Text(text, "quiet") for text in [_HINT, *(f"Greyed out: {why}" for why in reasons)])
            )


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and not value[0].startswith("["):
        value = value[0]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
