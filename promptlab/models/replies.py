"""Reading the JSON that a model was asked for into a pydantic model. Nothing is clamped or guessed."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from promptlab.errors import listing
from promptlab.models.request import InvalidReply
from promptlab.redaction import encodable, map_strings, redact

_OPENING = re.compile(r'\{\s*"')
# Maths such as \(x\), and Python's spelling of the three literals.
_BARE_BACKSLASH = re.compile(r'(\\["\\]|\\u[0-9a-fA-F]{4})|\\')
_PYTHON_LITERAL = re.compile(r'(?<=[^\\]"):\s*(True|False|None)(?=\s*[,}])')


class StrictReply(BaseModel):
    """A base that converts no types. A field's description says, in an error, what was wanted."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


def response_format(name: str, model: type[BaseModel]) -> dict[str, Any]:
    whole = model.model_json_schema()
    schema = _strict(whole, whole.get("$defs"))
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


def _strict(schema: dict[str, Any], named: Any) -> dict[str, Any]:
    """In the few keywords that providers' strict modes take."""
    if "$ref" in schema:
        return _strict(named[schema["$ref"].split("/")[-1]], named)
    if "anyOf" in schema:
        return {"type": [option["type"] for option in schema["anyOf"]]}
    if "items" in schema:
        return {"type": "array", "items": _strict(schema["items"], named)}
    if "properties" not in schema:
        return {word: schema[word] for word in ("type", "enum") if word in schema}
    fields = {key: _strict(field, named) for key, field in schema["properties"].items()}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def parse[M: BaseModel](text: str, model: type[M], quoted: Sequence[str] = ()) -> M:
    """The reply's verdict, which is the model's required fields.

    Every verdict in the text must be whole and say the same, and one must not be a copy from ``quoted``.
    """
    required = {
        name: field.alias or name for name, field in model.model_fields.items() if field.is_required()
    }
    keys = list(required.values())
    objects = next(filter(None, (_verdicts(reading, keys) for reading in _readings(text))), [])
    own = [found for found in objects if not any(_copied(found, answer, keys) for answer in quoted)]
    if not own:
        raise InvalidReply(f"it holds no whole JSON object of its own with {listing(keys)}.")
    verdict = _validated(own[-1], model)
    for other in [_validated(found, model) for found in objects if found is not own[-1]]:
        if any(getattr(other, name) != getattr(verdict, name) for name in required):
            raise InvalidReply(f"it holds verdicts that conflict on {listing(keys)}.")
    return verdict


def _validated[M: BaseModel](found: dict[str, Any], model: type[M]) -> M:
    try:
        # An escape can spell half of a surrogate pair, which no file can hold.
        return model.model_validate(map_strings(found, encodable))
    except ValidationError as error:
        first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    described = {field.alias or name: field.description for name, field in model.model_fields.items()}
    if wanted := described.get(key):
        raise InvalidReply(f'"{key}" is {redact(json.dumps(found.get(key)))[:60]}, not {wanted}.')
    raise InvalidReply(redact(f'"{key}": {first["msg"].rstrip(".")}.'))


def _copied(found: dict[str, Any], answer: str, keys: Sequence[str]) -> bool:
    """Whether the answer has each of these keys with its value, however it spells or nests them."""
    if not any(key in answer for key in keys):
        return False
    letters = _letters(answer)
    return all(_letters(json.dumps(item, ensure_ascii=False)) in letters for item in found.items())


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text.lower())


def _readings(text: str) -> Iterator[str]:
    """The reply as it is, and then with each repair. Most replies need none."""
    yield text
    yield _json_literals(text)
    yield _json_literals(_BARE_BACKSLASH.sub(lambda found: found[1] or "\\\\", text))


def _json_literals(text: str) -> str:
    return _PYTHON_LITERAL.sub(
        lambda found: ": " + ("null" if found[1] == "None" else found[1].lower()), text
    )


def _verdicts(text: str, keys: Sequence[str]) -> list[dict[str, Any]]:
    """The outermost objects with one of these keys, or none if the text around them casts doubt on them."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    verdicts, around, position, end = [], "", 0, 0
    while opening := _OPENING.search(text, position):
        try:
            found, position = decoder.raw_decode(text, opening.start())
        except ValueError, RecursionError:
            position = opening.end()
            continue
        if found.keys() & keys:
            verdicts.append(found)
            around += text[end : opening.start()]
            end = position
    after = text[end:]
    another = any(re.search(rf"""["']{re.escape(key)}\\*["']\s*:""", around + after) for key in keys)
    # It was then a draft, or a quotation inside an object that is itself broken.
    enclosed = "</think" in after or after.count("}") > after.count("{")
    return [] if another or enclosed else verdicts


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a key is repeated")
    return found
