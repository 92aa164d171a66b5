"""Reading a judge's verdict out of its reply. Nothing is clamped or guessed."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from promptlab.models.request import InvalidReply

_WINNERS = {"A": 1.0, "B": 0.0, "TIE": 0.5}
_OPENING = re.compile(r'\{\s*"')
_REASONING = re.compile(r"\s*<(think|thinking|reasoning)>.*?(?:</\1>|\Z)", re.DOTALL)
# Maths such as \(x\), and Python's spelling of the three literals.
_BARE_BACKSLASH = re.compile(r'(\\["\\]|\\u[0-9a-fA-F]{4})|\\')
_PYTHON_LITERAL = re.compile(r'(?<=[^\\]"):\s*(True|False|None)(?=\s*[,}])')
_MOST_OBJECTS = 200


@dataclass(frozen=True)
class Similarity:
    score: float
    justification: str
    drift_reason: str | None


def read_winner(text: str, answers: Sequence[str] = ()) -> tuple[float, str]:
    """The score for the answer shown first, and the reason."""
    verdict = final_object(text, "winner", answers)
    winner = verdict["winner"].strip().upper() if isinstance(verdict["winner"], str) else None
    if winner not in _WINNERS:
        raise _wrong(verdict, "winner", '"A", "B" or "tie"')
    return _WINNERS[winner], _reason(verdict)


def read_pass(text: str, answers: Sequence[str] = ()) -> tuple[float, str]:
    verdict = final_object(text, "pass", answers)
    if not isinstance(verdict["pass"], bool):
        raise _wrong(verdict, "pass", "true or false")
    return float(verdict["pass"]), _reason(verdict)


def read_similarity(text: str, answers: Sequence[str] = ()) -> Similarity:
    verdict = final_object(text, "similarity_score", answers)
    score = verdict["similarity_score"]
    if type(score) not in (int, float) or not 0 <= score <= 1:
        raise _wrong(verdict, "similarity_score", "a number from 0 to 1")
    expected: list[tuple[str, Any, str]] = [
        ("justification", str, "text"),
        ("drift_flag", bool, "true or false"),
        ("drift_reason", str | None, "text or null"),
    ]
    for key, kind, wanted in expected:
        if not isinstance(verdict.get(key), kind):
            raise _wrong(verdict, key, wanted)
    why = verdict.get("drift_reason")
    return Similarity(
        float(score), _reason(verdict, "justification"), why and _reason(verdict, "drift_reason")
    )


def _reason(verdict: dict[str, Any], key: str = "reason") -> str:
    # An escape can spell half of a surrogate pair, which no file can hold.
    return str(verdict.get(key) or "").encode(errors="replace").decode()


def _wrong(verdict: dict[str, Any], key: str, wanted: str) -> InvalidReply:
    return InvalidReply(f'"{key}" is {json.dumps(verdict.get(key))[:60]}, not {wanted}.')


def final_object(text: str, key: str, answers: Sequence[str] = ()) -> dict[str, Any]:
    """The last object with this key that is the judge's own, and not quoted from the ``answers``."""
    if reasoning := _REASONING.match(text):
        text = text[reasoning.end() :]
    planted = [value for answer in answers if key in answer for value, _, _ in _objects(answer, key)]
    for version in _readings(text):
        verdict, rest = None, ""
        for value, start, end in _objects(version, key):
            before, after = _has_prose(version[:start]), _has_prose(version[end:])
            # An object with no reason, in the middle of a sentence, is being talked about.
            if (value in planted and (before or after)) or (len(value) == 1 and before and after):
                rest = rest.replace(version[start:end], "", 1)
            else:
                verdict, rest = value, version[end:]
        # What follows can show that it was a draft, or a quotation inside a verdict that is itself broken.
        unfinished = re.search(rf"""["']{key}["']\s*:|</think""", rest) or rest.count("}") > rest.count("{")
        if verdict and not unfinished:
            return verdict
    raise InvalidReply(f'it holds no whole JSON object of its own with "{key}".')


def _readings(text: str) -> Iterator[str]:
    """The reply as it is, and then with each repair. Most replies need none."""
    yield text
    yield _json_literals(text)
    yield _json_literals(_BARE_BACKSLASH.sub(lambda found: found[1] or "\\\\", text))


def _has_prose(text: str) -> bool:
    return bool(re.search(r"\w", re.sub(r"```\w*", "", text)))


def _json_literals(text: str) -> str:
    return _PYTHON_LITERAL.sub(
        lambda found: ": " + ("null" if found[1] == "None" else found[1].lower()), text
    )


def _objects(text: str, key: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """The outermost objects that have this key, each with its start and end."""
    decoder, position = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats), 0
    for _ in range(_MOST_OBJECTS):
        if not (opening := _OPENING.search(text, position)):
            break
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            position = opening.end()
            continue
        if key in value:
            yield value, opening.start(), position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if pairs and Counter(key for key, _ in pairs).most_common(1)[0][1] > 1:
        raise ValueError("a key is repeated")
    return dict(pairs)
