"""The conditions that hold an answer against a gold one: a label, fields, a number or tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from promptlab.cases.cells import MAX_DEPTH
from promptlab.graders.base import Output
from promptlab.graders.reading import as_data, as_json, label_key, numbers_in, same_value

Found = tuple[str, dict[str, Any]]
"""What is wrong with an answer, or "", and what goes in its score's metadata."""


def gold_value(condition: str, text: str) -> Any:
    """What a case expects, or None if this text cannot be that."""
    if condition == "label":
        return text.strip() if label_key(text) else None
    if condition == "number":
        # A worked solution ends in its result.
        return next(reversed(numbers_in(text)), None)
    data = as_data(text)
    if condition == "fields":
        return _flat(data) if isinstance(data, dict) and data else None
    return _calls(data)


@dataclass(frozen=True)
class Gold:
    """``accepted`` has each case's right values. Any will do, and the first names its class or fields."""

    condition: str
    accepted: Mapping[str, list[Any]]
    tolerance: float
    has_tools: bool

    def expected(self, case: str) -> dict[str, Any]:
        """What the case counts towards, whether or not it was answered."""
        first = self.accepted[case][0]
        if self.condition == "label":
            return {"label": self._labels[label_key(first)]}
        return {"fields": list(first)} if self.condition == "fields" else {}

    def read(self, case: str, output: Output) -> Found:
        check = getattr(self, f"_{self.condition}")
        results = [check(output, value) for value in self.accepted[case]]
        fault, found = min(results, key=lambda result: bool(result[0]))
        expected = self.expected(case)
        if "label" in expected and not fault:
            found = {"answer": expected["label"]}
        return fault, expected | found

    @cached_property
    def _labels(self) -> dict[str, str]:
        """Each known label, as the cases first spell it."""
        spellings = dict.fromkeys(label for labels in self.accepted.values() for label in labels)
        return {label_key(label): label for label in reversed(spellings)}

    def _label(self, output: Output, wanted: str) -> Found:
        given = self._labels.get(label_key(output.text or ""))
        if given is None:
            return f'It is no known label; the right one is "{wanted}".', {"answer": None}
        right = given == self._labels[label_key(wanted)]
        return "" if right else f'It is "{given}", not "{wanted}".', {"answer": given}

    def _fields(self, output: Output, wanted: dict[str, Any]) -> Found:
        data = _json_within(output.text or "")
        if not isinstance(data, dict):
            return "It holds no JSON object.", {"wrong": list(wanted)}
        given = _flat(data)
        wrong = [path for path in wanted if not same_value(given.get(path), wanted[path], self.tolerance)]
        faults = [f"{p} is {_shown(given.get(p))}, not {_shown(wanted[p])}." for p in wrong]
        return " ".join(faults), {"wrong": wrong}

    def _number(self, output: Output, wanted: Any) -> Found:
        given = gold_value("number", output.text or "")
        if given is None:
            return f"It has no number; the right one is {wanted:f}.", {"number": None}
        right = same_value(given, wanted, self.tolerance)
        return "" if right else f"Its final number is {given:f}, not {wanted:f}.", {"number": f"{given:f}"}

    def _tool_calls(self, output: Output, wanted: list[Any]) -> Found:
        made = _calls([call for message in output.messages or [] for call in message.get("tool_calls") or []])
        # A model that has tools, and only writes a call down, has called nothing.
        if not made and not (output.messages and self.has_tools):
            made = _calls(_json_within(output.text or ""))
        extra, faults = list(made or []), []
        for call in wanted:
            matches = [at for at, other in enumerate(extra) if same_value(other, call, self.tolerance)]
            if matches:
                del extra[matches[0]]
            else:
                faults.append(f"It does not call {call[0]} with {_shown(call[1])}.")
        faults += [f"It calls {name} with {_shown(given)}, which is not expected." for name, given in extra]
        return " ".join(faults), {}


def _shown(value: Any) -> str:
    if value is None:
        return "nothing"
    return f'"{value}"' if isinstance(value, str) else str(value)


def _json_within(text: str) -> Any:
    """The JSON in an answer, which may have a code fence or a sentence around it."""
    spans = [
        text[text.find(opening) : text.rfind(closing) + 1] for opening, closing in (("{", "}"), ("[", "]"))
    ]
    found = map(as_json, sorted(spans, key=len, reverse=True))
    return next((data for data in found if data is not None), None)


def _flat(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value by its dotted path. A list is one value."""
    fields: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict) and value and prefix.count(".") < MAX_DEPTH:
            fields |= _flat(value, f"{prefix}{key}.")
        else:
            fields[f"{prefix}{key}"] = value
    return fields


def _calls(data: Any) -> list[Any] | None:
    """Each call as its name and its arguments, in any provider's form. None if these are not calls."""
    if isinstance(data, dict):
        data = data.get("tool_calls", [data])
    if not isinstance(data, list) or not all(isinstance(call, dict) for call in data):
        return None
    calls = []
    for call in data:
        inner = call["function"] if isinstance(call.get("function"), dict) else call
        if "name" not in inner:
            return None
        given: Any = next(
            (inner[key] for key in ("arguments", "args", "input", "parameters") if inner.get(key)), {}
        )
        parsed = as_json(given) if isinstance(given, str) else None
        calls.append([inner["name"], given if parsed is None else parsed])
    return calls
