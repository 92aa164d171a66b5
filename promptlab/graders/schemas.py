"""A JSON schema that checks all that its author meant, within a time limit."""

import re
import time
from collections.abc import Iterable, Iterator
from copy import deepcopy
from difflib import get_close_matches
from functools import partial
from typing import Any

import jsonschema
import referencing
import referencing.jsonschema
import regex

from promptlab.errors import PromptlabError

# Where providers put the schema, in a response format or in a tool's definition.
_WRAPPERS = ("response_format", "format", "json_schema", "function", "schema", "parameters", "input_schema")


class Schema:
    def __init__(self, schema: Any, owner: str, seconds: float) -> None:
        self._seconds, self._deadline = seconds, 0.0
        schema = _unwrapped(deepcopy(schema))
        kind = jsonschema.validators.validator_for(schema if isinstance(schema, dict) else {})
        try:
            kind.check_schema(schema)
            _prepare(schema, kind)
        except jsonschema.SchemaError as error:
            raise PromptlabError(
                f"{owner}: the json_schema is not valid ({error.message}). Correct it."
            ) from None
        keywords = {**kind.VALIDATORS, "pattern": self._pattern}
        timed = {name: partial(self._timed, name, check) for name, check in keywords.items()}
        extended = jsonschema.validators.extend(kind, timed)  # type: ignore[no-untyped-call]
        # An empty registry, so that a schema cannot make us fetch an address.
        self._validator = extended(
            schema, registry=referencing.Registry(), format_checker=kind.FORMAT_CHECKER
        )

    def fault(self, value: Any) -> jsonschema.ValidationError | None:
        self._deadline = time.thread_time() + self._seconds
        return next(self._validator.iter_errors(value), None)

    def _timed(self, name: str, check: Any, validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        if time.thread_time() > self._deadline:
            raise TimeoutError("it timed out")
        patterns = schema.get("patternProperties")
        if patterns and name in ("patternProperties", "additionalProperties") and isinstance(instance, dict):
            # The library's own matching cannot be stopped, so it is given the very keys that match.
            exact: dict[str, Any] = {}
            for key in instance:
                if matching := [part for pattern, part in patterns.items() if self._matches(pattern, key)]:
                    exact[rf"^{re.escape(key)}\Z"] = {"allOf": matching}
            schema = {**schema, "patternProperties": exact}
            value = schema[name]
        return check(validator, value, instance, schema)

    def _pattern(self, validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(instance, str) and not self._matches(pattern, instance):
            yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=self._seconds))


def _unwrapped(schema: Any) -> Any:
    if isinstance(schema, dict) and "properties" not in schema:
        for key in _WRAPPERS:
            if isinstance(schema.get(key), dict):
                return _unwrapped(schema[key])
    return schema


def _prepare(schema: Any, kind: Any) -> None:
    """Refuse what the library would pass over in silence, or could not be stopped in."""
    dialect = referencing.jsonschema.specification_with(kind.ID_OF(kind.META_SCHEMA))
    parts = [schema]
    for part in parts:
        parts.extend(dialect.subresources_of(part))
    parts = [part for part in parts if isinstance(part, dict)]
    for part in parts:
        # It would bring back the library's own validator, which has no time limit.
        part.pop("$schema", None)
        for key in part.keys() - {"example", "minContains", "maxContains", "additionalItems"}:
            _check_spelling(str(key), kind.VALIDATORS)
        _check_spelling(part.get("format", ""), kind.FORMAT_CHECKER.checkers)
        # Without a type, any answer that is not an object would pass.
        if part is schema and part.keys() & {"properties", "required"}:
            part.setdefault("type", "object")
    used = {key for part in parts for key in part}
    if {"patternProperties", "unevaluatedProperties"} <= used:
        raise jsonschema.SchemaError("beside patternProperties, use additionalProperties")
    if schema and parts and not used & kind.VALIDATORS.keys():
        raise jsonschema.SchemaError('it checks nothing; put its fields under "properties"')


def _check_spelling(word: str, known: Iterable[str]) -> None:
    if word not in known and (near := get_close_matches(word, known, 1, 0.85)):
        raise jsonschema.SchemaError(f'"{word}" is ignored; did you mean "{near[0]}"?')
