"""A dimension: one quality that is graded on its own."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from promptlab.cases.cells import as_text
from promptlab.errors import did_you_mean
from promptlab.inputs.settings import NUMBER, Amount, BadKey, Limit, Settings, Share
from promptlab.inputs.sources import Function

GraderName = Literal["rule", "reference", "pairwise", "judge", "measure"]
Measure = Literal["cost", "latency", "tokens", "words", "steps"]

GOLD = {
    "label": "a label",
    "fields": "a JSON object",
    "number": "a number",
    "tool_calls": 'a list such as [{"name": "find", "arguments": {}}]',
}
"""The conditions that hold an answer against a gold one, and what each needs of a case."""
TEMPLATES: dict[str, tuple[str, GraderName | None]] = {
    "relevance": ("Answers what was asked, without drifting from it.", "pairwise"),
    "tone": ("The tone suits the reader and their mood.", "pairwise"),
    "factual_accuracy": ("States only correct facts.", None),
    "correctness": ("Gives the correct answer.", None),
    "conciseness": ("Says what is needed in few words.", "pairwise"),
    "instruction_following": ("Does what the instructions ask, and nothing that they forbid.", "pairwise"),
    "faithfulness": ("Every claim is supported by the context.", "judge"),
    "citation_accuracy": ("Each citation points to a source that supports its claim.", "pairwise"),
    "completeness": ("Covers every fact that a full answer needs.", None),
    "no_hallucination": ("Invents no names, numbers or facts.", "judge"),
    "bug_detection": ("Finds the real bugs.", None),
    "false_positives": ("Reports no problem that isn't one.", "pairwise"),
    "actionability": ("Says exactly what to change.", "pairwise"),
    "style": ("Follows the usual style of the language.", "pairwise"),
    "tool_selection": ("Calls the right tools with the right arguments.", None),
    "step_efficiency": ("Takes no needless step.", "pairwise"),
    "error_recovery": ("Handles errors and missing information sensibly.", "pairwise"),
    "output_format": ("Keeps to the format that was asked for.", "pairwise"),
    "meaning": ("Carries the whole meaning of the source, with nothing added.", None),
    "fluency": ("Reads as if a native speaker wrote it.", "pairwise"),
    "terminology": ("Renders names and technical terms correctly and consistently.", "pairwise"),
    "clarity": ("Is easy to understand at the first reading.", "pairwise"),
    "no_distortion": ("Says nothing that the source does not.", "judge"),
    "originality": ("Fits the case at hand, and does not copy from examples.", "pairwise"),
}


def _text(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("put it in quotes. Without them, YAML reads 007 as 7, 1.10 as 1.1 and True as true.")
    return value


_AsWritten = Annotated[str | None, BeforeValidator(_text)]


class Rule(Settings):
    """A check that code can make. An answer passes if it meets every condition that is set."""

    max_words: Limit | None = None
    max_chars: Limit | None = None
    contains: list[str] | None = None
    not_contains: list[str] | None = None
    regex: _AsWritten = None
    equals: _AsWritten = None
    is_json: bool | None = Field(None, alias="json")
    json_schema: dict[str, Any] | str | None = None
    function: Function = None
    label: _AsWritten = None
    fields: str | None = None
    number: str | None = None
    tool_calls: str | None = None
    tolerance: Amount | None = None

    @property
    def gold(self) -> str | None:
        """Its condition that needs a gold answer."""
        return next((name for name in GOLD if getattr(self, name) is not None), None)

    @field_validator("contains", "not_contains", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        phrases = value if isinstance(value, list) else [value]
        if not phrases or "" in phrases:
            raise ValueError("give the text to look for, or a list of texts.")
        return list(map(_text, phrases))

    @field_validator("fields", "tool_calls", mode="before")
    @classmethod
    def _given_in_place(cls, value: Any) -> Any:
        return as_text(value) if isinstance(value, dict | list) else value

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        return {"function": data} if callable(data) else data

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.written():
            raise ValueError(f"set at least one of {', '.join(self.key_names())}.")
        if len(gold := [name for name in GOLD if name in self.written()]) > 1:
            raise BadKey(gold[1], f"the rule has `{gold[0]}` already. Give each its own dimension.")
        if self.tolerance is not None and self.gold in (None, "label"):
            raise BadKey("tolerance", "only `number`, `fields` and `tool_calls` use it. Remove it.")
        return self


class Dimension(Settings):
    """One quality to compare. With no ``grader``, the best one that the cases allow is chosen."""

    id: str = Field(min_length=1)
    description: str = ""
    grader: GraderName | None = None
    rule: Rule | None = None
    measure: Measure | None = None
    margin: Annotated[float, NUMBER, Field(gt=0, lt=0.5)] | None = None
    required: bool = False
    min_pass_rate: Share | None = None
    why: str = ""
    """Why it was suggested."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        if data in get_args(Measure):
            return {"id": data, "measure": data}
        if data not in TEMPLATES:
            raise ValueError(f'no template is called "{data}". {did_you_mean(data, TEMPLATES)}')
        return {"id": data, "description": TEMPLATES[data][0]}

    @field_validator("grader", "measure", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any, field: ValidationInfo) -> str:
        choices = get_args(GraderName if field.field_name == "grader" else Measure)
        name = str(value).strip().lower()
        if name not in choices:
            raise ValueError(f'no {field.field_name} is called "{value}". {did_you_mean(name, choices)}')
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.measure:
            passes_or_fails = self.rule or self.required or self.min_pass_rate is not None
            if passes_or_fails or self.grader not in (None, "measure"):
                raise BadKey(
                    "measure", "it takes no rule, grader, `required` or floor. Keep only a `margin`."
                )
            return self
        if self.grader == "measure":
            raise BadKey("grader", "say what to measure, as in `measure: cost`.")
        if self.grader == "rule" and self.rule is None:
            raise BadKey("grader", "say what to check, as in `rule: {max_words: 60}`.")
        if self.rule is not None and self.grader not in (None, "rule"):
            raise BadKey("rule", f"the {self.grader} grader ignores it. Remove it or set `grader: rule`.")
        if self.rule is None and not self.description.strip():
            raise BadKey("description", "say in a sentence what a good answer does; the judge grades by it.")
        if self.required and self.rule is None and self.grader != "judge":
            raise BadKey("required", "only a pass-or-fail grader can be required. Use `rule` or `judge`.")
        if self.min_pass_rate is not None and self.grader == "pairwise":
            raise BadKey("min_pass_rate", "the pairwise grader passes and fails nothing. Use `judge`.")
        return self

    @property
    def has_parts(self) -> bool:
        """Whether it has classes or fields. A rare one may come last, so it cannot stop early."""
        return self.rule is not None and self.rule.gold in ("label", "fields")

    @property
    def wording(self) -> str:
        """The id and the description, to match words against."""
        return f"{self.id.replace('_', ' ')} {self.description}".lower()
