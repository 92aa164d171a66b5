"""The base of every settings class, and validation errors in the user's terms."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.redaction import redact_error

_COMMA_IN_NUMBER = "Write decimals with a point, as in 0.5, and no thousands separator."


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this should be a number, not true or false.")
    if isinstance(value, str) and re.fullmatch(r"[-+\d.]*,[\d.,]+", value.strip()):
        raise ValueError(f'"{value}" has a comma. {_COMMA_IN_NUMBER}')
    return value


NUMBER = BeforeValidator(_plain_number)


class Settings(BaseModel):
    """Immutable, with no unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    def __init__(self, /, *args: Any, **fields: Any) -> None:
        name = type(self).__name__
        if args:
            raise PromptlabError(f"{name} takes named keys. Read a file with Experiment.load(path).")
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise explain(error, name, fields) from None

    # Only a direct call passes through it, so errors in nested settings keep their whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key, value in data.items():
            if value is None:
                _check_not_split(str(key))
            cls.check_key(str(key))
        # A key with nothing after it, as in "intent:", means the default.
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def check_key(cls, key: str) -> None:
        if key not in cls.key_names():
            cause = "keys are lower case" if key.lower() in cls.key_names() else "unknown key"
            raise BadKey(key, f"{cause}. {did_you_mean(key, cls.key_names())}")

    @classmethod
    def parse(cls, data: Any, name: str) -> Self:
        """Validate data from the file ``name``."""
        try:
            return cls.model_validate(plain(data))
        except ValidationError as error:
            raise explain(error, name, data) from None

    def written(self) -> dict[str, Any]:
        """As a file would hold it."""
        return self.model_dump(by_alias=True, exclude_defaults=True, exclude_none=True)


class Versioned(Settings):
    """The settings of a whole file."""

    VERSION: ClassVar[int] = 1
    version: int = VERSION

    # It runs before the check of the keys, since a newer file may have keys that are new too.
    @model_validator(mode="before")
    @classmethod
    def _readable(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and str(data.get("version") or cls.VERSION) != str(cls.VERSION):
            raise BadKey("version", f"this promptlab reads version {cls.VERSION}. Upgrade promptlab.")
        return data


class BadKey(ValueError):
    """A fault of one key, which the message can then point to."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _check_not_split(key: str) -> None:
    """Between braces a comma ends a value, and YAML takes the rest for a key with no value."""
    if key.isdigit():
        raise BadKey(key, f"a comma has split a number. {_COMMA_IN_NUMBER}")
    if not key.isidentifier():
        raise BadKey(key, "a comma has split a text, or a colon lacks its space. Put text in quotes.")


def plain(data: Any) -> Any:
    """Without the YAML library's subclasses, which carry comments and quoting."""
    if isinstance(data, Mapping):
        return {plain(key): plain(value) for key, value in data.items()}
    if isinstance(data, list):
        return [plain(value) for value in data]
    kind = next((kind for kind in (bool, str, int, float) if isinstance(data, kind)), None)
    return kind(data) if kind else data


def explain(error: ValidationError, name: str, data: Any) -> PromptlabError:
    # An unknown key is often the cause of a missing one, so it goes first.
    first = min(error.errors(), key=lambda e: e["type"] == "missing")
    cause = first.get("ctx", {}).get("error")
    path = [*first["loc"], *([cause.key] if isinstance(cause, BadKey) else [])]
    steps = "".join(f"[{step + 1}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    line = _line(data, path)
    where = ", ".join(filter(None, [f"{name} line {line}" if line else name, steps]))
    return PromptlabError(redact_error(f"{where}: {cause or _problem(first)}"))


def one_of(value: Any, choices: Any, what: str) -> Any:
    """Check a value against a Literal type, offering the nearest choice."""
    if (name := str(value).strip().lower()) not in get_args(choices):
        raise ValueError(f'no {what} is called "{value}". {did_you_mean(name, get_args(choices))}')
    return name


def _problem(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is needed. Add it."
    if error["type"] in ("model_type", "dict_type"):
        return "this needs keys and values, as in {key: value}."
    if error["type"] in ("list_type", "tuple_type"):
        return 'this needs a list. Start each item with "- ".'
    return f"{error['msg'].replace('Input should', 'this should')}, not {str(error['input'])[:60]!r}."


def _line(data: Any, path: Sequence[str | int]) -> int | None:
    line = None
    for step in path:
        try:
            line, data = data.lc.data[step][0] + 1, data[step]
        except (AttributeError, KeyError, TypeError):
            break
    return line
