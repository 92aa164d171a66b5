"""Checks that code can make."""

import asyncio
import json
import numbers
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import regex

from promptlab.cases.cells import Frame
from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError
from promptlab.graders.base import Output, Pointwise, Score
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.functions import Binding, Importer, describe_crash
from promptlab.inputs.prompts import Case, Template
from promptlab.models.loop import call_user
from promptlab.models.request import CallError
from promptlab.models.session import Session
from promptlab.redaction import redact, redact_error
from promptlab.suggest.diff import count_words

_REGEX_SECONDS = 1.0
_FUNCTIONS_AT_ONCE = 8


class RuleGrader(Pointwise):
    """A rule, checked for faults of its own when it is built, and so before any call."""

    def __init__(self, dimension: Dimension, cases: Frame, importer: Importer, folder: Path) -> None:
        super().__init__(dimension)
        assert dimension.rule
        self._rule = rule = dimension.rule
        owner = f'the rule of dimension "{dimension.id}"'

        def templates(*texts: str | None) -> list[Template]:
            return [Template(text, cases, owner) for text in texts if text is not None]

        self._wanted, self._banned = templates(*rule.contains or []), templates(*rule.not_contains or [])
        self._patterns, self._exact = templates(rule.regex), templates(rule.equals)
        for pattern in self._patterns:
            try:
                regex.compile(pattern.fill(dict.fromkeys(cases.columns, "x")))
            except regex.error as error:
                raise PromptlabError(f"{owner}: the regex is not valid ({error}). Correct it.") from None
        self._schema = None if rule.json_schema is None else _validator(rule.json_schema, folder, owner)
        self._function = rule.function and Binding(
            importer.find(rule.function, owner), cases, owner, checks=True
        )
        self._at_once = asyncio.Semaphore(_FUNCTIONS_AT_ONCE)

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        return output.score(*await self.check(case, output.text or ""))

    async def check(self, case: Case, answer: str) -> tuple[float, str]:
        """1 for a pass or 0, and why. A function may also give a score in between."""
        if faults := [*self._text_faults(case, answer), *self._json_faults(answer)]:
            return 0.0, " ".join(faults)
        if not self._function:
            return 1.0, "It meets the rule."
        try:
            async with self._at_once:
                result = await call_user(self._function, answer, case.row)
        except Exception as error:
            raise CallError(f"The rule's function raised {describe_crash(error)}") from None
        value, reason = result if isinstance(result, tuple) and len(result) == 2 else (result, "")
        if not isinstance(value, numbers.Real | np.bool_) or not 0 <= float(value) <= 1:
            shown = redact_error(repr(value))[:60]
            raise CallError(
                f"The rule's function returned {shown}. Return True, False or a number from 0 to 1."
            )
        return float(value), redact_error(str(reason)) or f"The function returned {value}."

    def _text_faults(self, case: Case, answer: str) -> Iterator[str]:
        rule, answer = self._rule, _composed(answer)
        folded = answer.casefold()
        if rule.max_words is not None and (words := count_words(answer)) > rule.max_words:
            yield f"It has {words} words; the limit is {rule.max_words}."
        if rule.max_chars is not None and len(answer) > rule.max_chars:
            yield f"It has {len(answer)} characters; the limit is {rule.max_chars}."
        for phrases in _filled(self._wanted, case):
            if not any(phrase.casefold() in folded for phrase in phrases):
                yield f'It lacks "{phrases[0]}".'
        for phrases in _filled(self._banned, case):
            yield from (f'It contains "{p}".' for p in phrases if p and p.casefold() in folded)
        for texts in _filled(self._exact, case):
            if answer.strip() not in map(str.strip, texts):
                yield f'It is not "{texts[0]}".'
        for patterns in _filled(self._patterns, case, regex.escape):
            try:
                if not any(regex.search(pattern, answer, timeout=_REGEX_SECONDS) for pattern in patterns):
                    yield f"It does not match {patterns[0]}"
            except (TimeoutError, regex.error) as error:
                raise CallError(f"The regex could not be applied ({error}). Simplify it.") from None

    def _json_faults(self, answer: str) -> Iterator[str]:
        if self._rule.is_json is None and self._schema is None:
            return
        try:
            value = json.loads(answer, parse_constant=_refuse)
        except (ValueError, RecursionError) as error:
            if self._rule.is_json is not False:
                yield f"It is not valid JSON: {error}."
            return
        if self._rule.is_json is False:
            yield "It is JSON."
        elif self._schema is not None:
            try:
                fault = next(self._schema.iter_errors(value), None)
            except Exception as error:  # A reference that leads nowhere shows only when it is followed.
                raise CallError(f"The json_schema could not be applied: {redact(str(error))[:200]}") from None
            if fault:
                yield f"It breaks the schema at {fault.json_path}: {redact(fault.message)[:200]}."


def _filled(templates: list[Template], case: Case, quote: Any = str) -> Iterator[list[str]]:
    """Each template's texts for this case. Any accepted reference will do for {{reference}}."""
    rows = [{**case.row, "reference": reference} for reference in case.references] or [dict(case.row)]
    for template in templates:
        yield list(dict.fromkeys(_composed(template.fill(row, quote=quote)) for row in rows))


def _composed(text: str) -> str:
    # An accent can be stored in two ways that look the same.
    return unicodedata.normalize("NFC", text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _validator(schema: Any, folder: Path, owner: str) -> Any:
    import jsonschema
    import referencing

    if isinstance(schema, str):
        schema = parse_yaml(read_text(folder / schema), schema)
    kind = jsonschema.validators.validator_for(schema if isinstance(schema, dict) else {})
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise PromptlabError(
            f"{owner}: the json_schema is not valid ({error.message}). Correct it."
        ) from None
    # An empty registry, so that a schema cannot make us fetch an address.
    return kind(schema, registry=referencing.Registry())
