"""Step 3: the models, and each dimension's grader."""

import json
from functools import partial
from typing import Any

import ipywidgets as w

from promptlab import Dimension, PromptlabError
from promptlab.inputs.dimensions import GOLD, Rule
from promptlab.report.page import Facts, Text
from promptlab.run.rubric import GRADERS, Rubric
from promptlab.suggest.dimensions import recommended_grader, word_limit_text
from promptlab.widgets.dimensions import change
from promptlab.widgets.models import ModelPanel
from promptlab.widgets.parts import (
    Field,
    Panel,
    View,
    captioned,
    check_box,
    number_in,
    row,
    text_box,
    visible,
)
from promptlab.widgets.state import Bench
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
_PASS_OR_FAIL = ("rule", "judge")
_CHOICES = [grader for grader in GRADERS if grader != "measure"]


class _Row(w.VBox):  # type: ignore[misc]
    def __init__(self, panel: Panel, bench: Bench, name: str) -> None:
        self._change = partial(change, bench, name)
        # The file holds these only under a grader that uses them, so they wait here for a switch back.
        self._rule: dict[str, Any] = {}
        self._required = False
        self._floor: float | None = None
        self._first_condition = False
        self.buttons = {grader: panel.button(grader, partial(self._pick, grader)) for grader in _CHOICES}
        self.condition = Field(panel, w.Dropdown(options=Rule.key_names()), lambda _: self._show_condition())
        self.setting = Field(panel, text_box(), self._set_condition)
        box = check_box("Required: one new failure is a WORSE")
        self.floor = Field(panel, text_box("none"), self._set_floor)
        self.required = Field(panel, box, lambda required: self._change(required=required))
        self._title = View(flex="1 1 260px")
        self._note = View()
        self._form = row(
            captioned("Condition", self.condition.widget, "0 1 160px"),
            captioned("Value; empty removes it", self.setting.widget),
        )
        self._limits = row(captioned("Lowest pass rate, in %", self.floor.widget, "0 1 160px"), box)
        heading = row(self._title, *self.buttons.values(), middle=True)
        super().__init__([heading, self._note, self._form, self._limits])
        self.add_class("pl-item")

    def mirror(self, dimension: Dimension, rubric: Rubric) -> None:
        self._dimension = dimension
        if dimension.rule:
            self._rule = dimension.rule.written()
            self._first_condition = False
        if dimension.grader in _PASS_OR_FAIL:
            self._required = dimension.required
        if dimension.grader != "pairwise":
            self._floor = dimension.min_pass_rate
        blocked = {
            g: why for g in _CHOICES if (why := rubric.obstacle(dimension.model_copy(update={"grader": g})))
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
        self.floor.mirror("" if dimension.min_pass_rate is None else f"{100 * dimension.min_pass_rate:.10g}")
        visible(self._limits, dimension.grader not in ("pairwise", "measure"))
        visible(self.required.widget, dimension.grader in _PASS_OR_FAIL)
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
            return
        rule = self._rule if grader == "rule" else None
        required = self._required and grader in _PASS_OR_FAIL
        floor = None if grader == "pairwise" else self._floor
        self._change(grader=grader, rule=rule, required=required, min_pass_rate=floor)

    def _set_floor(self, text: str) -> None:
        percent = number_in(text)
        # 0.9 is meant as 90%, and as 0.9% it would let everything through.
        if percent is not None and not 1 < percent <= 100:
            raise PromptlabError("give a percentage above 1 and up to 100, such as 90.")
        self._change(min_pass_rate=percent and round(percent / 100, 9))

    def _show_condition(self) -> None:
        key = self.condition.widget.value
        self.setting.widget.placeholder = _EXAMPLES.get(key, "")
        self.setting.mirror(_shown(self._rule[key]) if key in self._rule else "")

    def _set_condition(self, text: str) -> None:
        key = self.condition.widget.value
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


class GraderPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self.rows: dict[str, _Row] = {}
        self._list = w.VBox()
        self._hint = View()
        self.lay_out(bench.panel(ModelPanel), self._hint, self._list)
        self.watch(bench, self._refresh)

    def _refresh(self) -> None:
        self._hint.show(*self._bench.trouble)
        if rubric := self._bench.rubric:
            for dimension in rubric.dimensions:
                if dimension.id not in self.rows:
                    self.rows[dimension.id] = _Row(self, self._bench, dimension.id)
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
