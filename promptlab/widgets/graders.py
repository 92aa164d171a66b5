"""Step 3: each dimension's grader, the model and the judge."""

import json
from functools import partial
from typing import Any

import ipywidgets as w

from promptlab import Dimension, Experiment, PromptlabError
from promptlab.inputs.dimensions import Rule
from promptlab.report.page import Facts, Text
from promptlab.run.rubric import GRADERS, Rubric
from promptlab.suggest.dimensions import recommended_grader, word_limit_text
from promptlab.widgets.dimensions import change
from promptlab.widgets.parts import Field, Panel, View, captioned, row, text_box, visible
from promptlab.widgets.state import Bench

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
}
_STRUCTURED = {"contains": "[", "not_contains": "[", "json_schema": "{"}
_HINT = "Keys stay in the environment. ★ marks the recommended grader."
_PASS_OR_FAIL = ("rule", "judge")
_ROLES = {
    "model": ("Model that answers", "local, or provider/model"),
    "judge": ("Judge", "the same; or such as openai/gpt-4o-2024-08-06"),
}
_CONNECTION = {
    "api_base": ("Address, if you host it", "http://127.0.0.1:8000/v1"),
    "api_key_env": ("Variable that holds its key", "the provider's usual one"),
}


class _Row(w.VBox):  # type: ignore[misc]
    def __init__(self, panel: Panel, bench: Bench, name: str) -> None:
        self._change = partial(change, bench, name)
        # The file holds these only under a grader that uses them, so they wait here for a switch back.
        self._rule: dict[str, Any] = {}
        self._required = False
        self._first_condition = False
        self.buttons = {grader: panel.button(grader, partial(self._pick, grader)) for grader in GRADERS}
        self.condition = Field(panel, w.Dropdown(options=list(_EXAMPLES)), lambda _: self._show_condition())
        self.setting = Field(panel, text_box(), self._set_condition)
        box = w.Checkbox(
            description="Required: one new failure is a WORSE", indent=False, layout={"width": "auto"}
        )
        self.required = Field(panel, box, lambda required: self._change(required=required))
        self._title = View(flex="1 1 260px")
        self._note = View()
        self._form = row(
            captioned("Condition", self.condition.widget, "0 1 160px"),
            captioned("Value; empty removes it", self.setting.widget),
        )
        super().__init__([row(self._title, *self.buttons.values(), middle=True), self._note, self._form, box])
        self.add_class("pl-item")

    def mirror(self, dimension: Dimension, rubric: Rubric) -> None:
        self._dimension = dimension
        if dimension.rule:
            self._rule = dimension.rule.written()
            self._first_condition = False
        if dimension.grader in _PASS_OR_FAIL:
            self._required = dimension.required
        blocked = {
            g: why for g in GRADERS if (why := rubric.obstacle(dimension.model_copy(update={"grader": g})))
        }
        recommended = recommended_grader(dimension, rubric.setup.frame.columns)
        for grader, button in self.buttons.items():
            button.description = f"{grader} ★" if grader == recommended else grader
            button.button_style = "primary" if grader == dimension.grader else ""
            button.disabled = grader in blocked
            button.tooltip = blocked.get(grader, GRADERS[grader])
        self._title.show(Facts([(dimension.id, dimension.description)]))
        self.obstacles = list(blocked.values())
        if self._rule and self.condition.known not in self._rule:
            self.condition.mirror(next(iter(self._rule)))
        self._show_condition()
        self.required.mirror(dimension.required)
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
        self._change(grader=grader, rule=rule, required=self._required and grader in _PASS_OR_FAIL)

    def _show_condition(self) -> None:
        key = self.condition.widget.value
        self.setting.widget.placeholder = _EXAMPLES[key]
        self.setting.mirror(_shown(self._rule[key]) if key in self._rule else "")

    def _set_condition(self, text: str) -> None:
        key = self.condition.widget.value
        try:
            value = json.loads(text) if text[:1] == _STRUCTURED.get(key) else text or None
        except ValueError as error:
            raise PromptlabError(f"{key}: this is not valid JSON ({error}). Correct it.") from None
        rule = Rule.parse(self._rule | {key: value}, "Rule")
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
        self.models: dict[str, dict[str, Field]] = {role: {} for role in _ROLES}
        forms = []
        for role, naming in _ROLES.items():
            boxes = []
            for key, (caption, hint) in {"name": naming, **_CONNECTION}.items():
                self.models[role][key] = field = Field(
                    self, text_box(hint), partial(self._set_model, role, key)
                )
                boxes.append(captioned(caption, field.widget, "2 1 260px" if key == "name" else "1 1 180px"))
            forms.append(row(*boxes))
        self._list = w.VBox()
        self._hint = View()
        self.lay_out(*forms, self.message, self._hint, self._list)
        self.follow(bench, "readings", self._refresh)

    def _refresh(self) -> None:
        for role, fields in self.models.items():
            model = getattr(self._bench.experiment, role)
            for key, field in fields.items():
                field.mirror(getattr(model, key, None) or "")
                field.widget.disabled = key != "name" and (model is None or model.local)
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

    def _set_model(self, role: str, key: str, text: str) -> None:
        model = getattr(Experiment.load(self._bench.path), role)
        value = text.strip()
        # A short max_tokens that keeps the local model quick would cut off a hosted model's answers.
        kept = {} if model is None or model.local or (key, value) == ("name", "local") else model.written()
        settings = {name: setting for name, setting in (kept | {key: value}).items() if setting != ""}
        self._bench.edit(**{role: settings if "name" in settings else None})


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and not value[0].startswith("["):
        value = value[0]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
