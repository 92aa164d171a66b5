"""Step 3: each dimension's grader, the model and the judge."""

import json
from functools import partial
from typing import Any

import ipywidgets as w

from promptlab.errors import PromptlabError
from promptlab.inputs.dimensions import Dimension, Rule
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.suggestions import recommended_grader, word_limit_text
from promptlab.report.page import Facts, Text
from promptlab.results.steps import GRADERS
from promptlab.widgets.dimensions import change
from promptlab.widgets.parts import Field, Panel, View, captioned, row, text_box, visible
from promptlab.widgets.state import Bench
from promptlab.workflows.study import Study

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
_FIRST_RULE = {"max_words": 60}
_MODEL_FORM = {
    "name": ("{}", "local, or provider/model"),
    "api_base": ("Address, if you host it", "http://127.0.0.1:8000/v1"),
    "api_key_env": ("Variable that holds its key", "the provider's usual one"),
}


class _Row(w.VBox):  # type: ignore[misc]
    def __init__(self, panel: Panel, bench: Bench, name: str) -> None:
        self._change, self._rule = partial(change, bench, name), dict[str, Any]()
        self.buttons = {grader: panel.button(grader, partial(self._pick, grader)) for grader in GRADERS}
        self.condition = Field(panel, w.Dropdown(options=list(_EXAMPLES)), lambda _: self._show_condition())
        self.setting = Field(panel, text_box(), self._set_condition)
        box = w.Checkbox(
            description="Required: one new failure is a WORSE", indent=False, layout={"width": "auto"}
        )
        self.required = Field(panel, box, lambda required: self._change(required=required))
        self._title, self._note = View(flex="1 1 260px"), View()
        self._form = row(
            captioned("Condition", self.condition.widget, "0 1 160px"),
            captioned("Value; empty removes it", self.setting.widget),
        )
        super().__init__([row(self._title, *self.buttons.values(), middle=True), self._note, self._form, box])
        self.add_class("pl-item")

    def mirror(self, dimension: Dimension, study: Study) -> None:
        self._rule = dimension.rule.written() if dimension.rule else {}
        self._description = dimension.description
        blocked = {
            g: why for g in GRADERS if (why := study.obstacle(dimension.model_copy(update={"grader": g})))
        }
        recommended = recommended_grader(dimension, study.frame.columns)
        for grader, button in self.buttons.items():
            button.description = f"{grader} ★" if grader == recommended else grader
            button.button_style = "primary" if grader == dimension.grader else ""
            button.disabled, button.tooltip = grader in blocked, blocked.get(grader, GRADERS[grader])
        self._title.show(Facts([(dimension.id, dimension.description)]))
        conditions = [f"{key}: {_shown(value)}." for key, value in self._rule.items()]
        self._note.show(Text(" ".join([GRADERS[dimension.grader or "pairwise"], *conditions]), "quiet"))
        self.obstacles = list(blocked.values())
        if self._rule and self.condition.known not in self._rule:
            self.condition.mirror(next(iter(self._rule)))
        self._show_condition()
        self.required.mirror(dimension.required)
        visible(self._form, dimension.rule)
        visible(self.required.widget, dimension.grader in ("rule", "judge"))

    def _pick(self, grader: str) -> None:
        rule = (self._rule or _FIRST_RULE) if grader == "rule" else None
        self._change(
            grader=grader, rule=rule, required=self.required.widget.value and grader in ("rule", "judge")
        )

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
        rule = Rule(**self._rule | {key: value})
        # A description that only restates the limit must not contradict the new one.
        restated = rule.max_words and self._description == word_limit_text(self._rule.get("max_words"))
        description = word_limit_text(rule.max_words) if restated else self._description
        self._change(rule=rule.written(), description=description)


class GraderPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self.rows: dict[str, _Row] = {}
        self.models = {
            role: {
                key: Field(self, text_box(hint), partial(self._set_model, role, key))
                for key, (_, hint) in _MODEL_FORM.items()
            }
            for role in ("model", "judge")
        }
        self.models["judge"]["name"].widget.placeholder = "the same; or such as openai/gpt-4o-2024-08-06"
        titles = {"model": "Model that answers", "judge": "Judge"}
        forms = [
            row(
                *(
                    captioned(
                        _MODEL_FORM[key][0].format(titles[role]),
                        f.widget,
                        "2 1 260px" if key == "name" else "1 1 180px",
                    )
                    for key, f in fields.items()
                )
            )
            for role, fields in self.models.items()
        ]
        self._list, self._hint = w.VBox(), View()
        self.lay_out(*forms, self.message, self._hint, self._list)
        bench.follow(self, self._refresh)

    def _refresh(self) -> None:
        for role, fields in self.models.items():
            model = getattr(self._bench.experiment, role)
            for key, field in fields.items():
                field.mirror(getattr(model, key, None) or "")
                field.widget.disabled = key != "name" and (model is None or model.local)
        self._hint.show(*self._bench.trouble())
        if study := self._bench.study:
            self.rows = {d.id: self.rows.get(d.id) or _Row(self, self._bench, d.id) for d in study.dimensions}
            for dimension in study.dimensions:
                self.rows[dimension.id].mirror(dimension, study)
            self._list.children = list(self.rows.values())
            reasons = dict.fromkeys(why for line in self.rows.values() for why in line.obstacles)
            self._hint.show(
                *(Text(text, "quiet") for text in [_HINT, *(f"Greyed out: {why}" for why in reasons)])
            )

    def _set_model(self, role: str, key: str, text: str) -> None:
        model, value = getattr(Experiment.load(self._bench.path), role), text.strip()
        # A short max_tokens that keeps the local model quick would cut off a hosted model's answers.
        kept = {} if model is None or model.local or (key, value) == ("name", "local") else model.written()
        settings = {name: setting for name, setting in (kept | {key: value}).items() if setting != ""}
        self._bench.edit(**{role: settings if "name" in settings else None})


def _shown(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 and value[0][:1] != "[" else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
