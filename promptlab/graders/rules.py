"""Checks that code can make."""

import asyncio
import json
import numbers
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import regex

from promptlab.cases.cells import Frame, as_text
from promptlab.cases.tables import place
from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError
from promptlab.graders.base import Output, Pointwise, Score
from promptlab.graders.gold import Gold, gold_value
from promptlab.graders.reading import as_data, count_words, has_phrase, same_text
from promptlab.inputs.dimensions import GOLD, Dimension
from promptlab.inputs.functions import Binding, Importer
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.settings import Model
from promptlab.models.loop import call_user
from promptlab.models.request import TIMEOUT, CallError
from promptlab.models.session import Session
from promptlab.models.waiting import users_code
from promptlab.redaction import redact, redact_error

_MATCHING_SECONDS = 1.0
_FUNCTIONS_AT_ONCE = 8


class RuleGrader(Pointwise):
    """A rule, checked for faults of its own when it is built, and so before any call."""

    def __init__(
        self, dimension: Dimension, cases: Frame, importer: Importer, folder: Path, model: Model | None = None
    ) -> None:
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
        for template in [*self._wanted, *self._patterns]:
            if template.columns:
                # Every answer contains an empty text.
                _expected(template, cases, lambda text: text.strip() or None, f"{owner} needs a text")
        self._gold = None
        if rule.gold:
            (template,) = templates(getattr(rule, rule.gold))
            read, need = partial(gold_value, rule.gold), f"{owner} needs {GOLD[rule.gold]}"
            accepted = _expected(template, cases, read, need, whole=rule.gold != "label")
            has_tools = bool(model and "tools" in model.settings) or "tools" in cases.provenance.roles
            self._gold = Gold(rule.gold, accepted, rule.tolerance or 0, has_tools)
        self._schema = None
        if (schema := rule.json_schema) is not None:
            from promptlab.graders.schemas import Schema

            written = parse_yaml(read_text(folder / schema), schema) if isinstance(schema, str) else schema
            self._schema = Schema(written, owner, _MATCHING_SECONDS)
        self._function = rule.function and Binding(
            importer.find(rule.function, owner), cases, owner, checks=True
        )
        self._timeout = (model and model.timeout) or TIMEOUT
        self._at_once = asyncio.Semaphore(_FUNCTIONS_AT_ONCE)

    async def grade(self, session: Session, case: Case, outputs: Sequence[Output]) -> list[Score]:
        scores = await super().grade(session, case, outputs)
        if self._gold is None:
            return scores
        # An answer that is missing must still count against its class.
        return [replace(s, metadata=self._gold.expected(case.id)) if s.value is None else s for s in scores]

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        answer = output.text or ""
        wrong, found = self._gold.read(case.id, output) if self._gold else ("", None)
        faults = [wrong] if wrong else []
        for number, turn in enumerate(output.turns[:-1], 1):
            faults += [f"Turn {number}: {fault}" for fault in self._breaches(case, turn)]
        if faults:
            return output.score(0.0, " ".join([*faults, *self._faults(case, answer)]), metadata=found)
        return output.score(*await self.check(case, answer), metadata=found)

    async def check(self, case: Case, answer: str) -> tuple[float, str]:
        """1 for a pass or 0, and why. A function may also give a score in between."""
        if faults := self._faults(case, answer):
            return 0.0, " ".join(faults)
        if not self._function:
            return 1.0, "It meets the rule."
        async with self._at_once, users_code("The rule's function", self._timeout):
            result = await call_user(self._function, answer, case.row)
        value, reason = result if isinstance(result, tuple) and len(result) == 2 else (result, "")
        if not isinstance(value, numbers.Real | np.bool_) or not 0 <= float(value) <= 1:
            shown = redact_error(repr(value))[:60]
            raise CallError(
                f"The rule's function returned {shown}. Return True, False or a number from 0 to 1."
            )
        return float(value), redact_error(str(reason)) or f"The function returned {value}."

    def _faults(self, case: Case, answer: str) -> list[str]:
        return [*self._breaches(case, answer), *self._lacks(case, answer), *self._json_faults(answer)]

    def _breaches(self, case: Case, answer: str) -> Iterator[str]:
        """Of what the rule forbids or limits, which holds for every turn."""
        rule = self._rule
        if rule.max_words is not None and (words := count_words(answer)) > rule.max_words:
            yield f"It has {words} words; the limit is {rule.max_words}."
        if rule.max_chars is not None and (size := len(_composed(answer))) > rule.max_chars:
            yield f"It has {size} characters; the limit is {rule.max_chars}."
        for template in self._banned:
            phrases = _any_of(template, case.row)
            yield from (f'It contains "{p}".' for p in phrases if p and has_phrase(answer, p))
        if rule.is_json is False and not _parsed(answer)[1]:
            yield "It is JSON."

    def _lacks(self, case: Case, answer: str) -> Iterator[str]:
        for template in self._wanted:
            absent = [
                [p for p in texts if not has_phrase(answer, p)] for texts in _filled(template, case.row)
            ]
            if all(absent):
                yield from (f'It lacks "{phrase}".' for phrase in absent[0])
        for template in self._exact:
            texts = [*_any_of(template, case.row, whole=True), *_any_of(template, case.row)]
            if not any(same_text(answer, text) for text in texts):
                yield f'It is not "{texts[0]}".'
        for template in self._patterns:
            patterns, text = _any_of(template, case.row, quote=regex.escape), _composed(answer)
            try:
                if not any(regex.search(_composed(p), text, timeout=_MATCHING_SECONDS) for p in patterns):
                    yield f"It does not match {' or '.join(patterns)}"
            except (TimeoutError, regex.error) as error:
                raise CallError(f"The regex could not be applied ({error}). Simplify it.") from None

    def _json_faults(self, answer: str) -> Iterator[str]:
        if not self._rule.is_json and self._schema is None:
            return
        value, invalid = _parsed(answer)
        if invalid:
            yield f"It is not valid JSON: {invalid}."
        elif self._schema is not None:
            try:
                fault = self._schema.fault(value)
            except Exception as error:  # A reference that leads nowhere shows only when it is followed.
                raise CallError(f"The json_schema could not be applied: {redact(str(error))[:200]}") from None
            if fault:
                yield f"It breaks the schema at {fault.json_path}: {redact(fault.message)[:200]}."


def _filled(template: Template, row: Any, *, whole: bool = False, quote: Any = str) -> list[list[str]]:
    """For each accepted reference, the template's text, or one for each item where a column holds a list."""
    references = row.get("references") if template.places("reference") else None
    filled = []
    for reference in references or [row.get("reference")]:
        rows = [{**row, "reference": reference}]
        for column in [] if whole else template.columns.values():
            rows = [{**each, column: item} for each in rows for item in _items(each[column])]
        filled.append([template.fill(each, quote=quote) for each in rows])
    return filled


def _any_of(template: Template, row: Any, **how: Any) -> list[str]:
    return list(dict.fromkeys(text for texts in _filled(template, row, **how) for text in texts))


def _items(cell: Any) -> list[Any]:
    items = as_data(cell) if isinstance(cell, str) else cell
    citation = isinstance(cell, str) and regex.fullmatch(r"\[\d+\]", cell)
    if isinstance(items, list) and not citation and not any(isinstance(i, dict | list) for i in items):
        return list(map(as_text, items))
    return [cell]


def _expected(
    template: Template, cases: Frame, read: Callable[[str], Any], need: str, *, whole: bool = False
) -> dict[str, list[Any]]:
    """What each case expects. A text that reads as None stops the run."""
    found, columns = {}, list(cases.columns)
    for index, cells in zip(cases.index, cases.to_numpy(object), strict=True):
        row = dict(zip(columns, cells, strict=True))
        texts = _any_of(template, row, whole=whole) or [""]
        found[row["id"]] = values = [read(text) for text in texts]
        if None in values:
            shown = redact(texts[values.index(None)])[:60]
            raise PromptlabError(
                f'{place(cases, index)}: {need}, and {template.text} is "{shown}". '
                "Correct it or remove the case."
            )
    return found


def _composed(text: str) -> str:
    # An accent can be stored in two ways that look the same.
    return unicodedata.normalize("NFC", text)


def _parsed(answer: str) -> tuple[Any, str]:
    """The answer as JSON, or else why it is none."""
    try:
        return json.loads(answer, parse_constant=_refuse), ""
    except (ValueError, RecursionError) as error:
        return None, str(error)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")
