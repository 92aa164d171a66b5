"""The base of every settings class, and validation errors in the user's terms."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic._internal._model_construction import ModelMetaclass
from pydantic_core import ErrorDetails

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.redaction import redact_error


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this should be a number, not true or false.")
    return value


NUMBER = BeforeValidator(_not_a_flag)


class _Checked(ModelMetaclass):
    # Only a direct call passes here, so errors in nested settings keep their whole path.
    def __call__(cls, *args: Any, **fields: Any) -> Any:
        try:
            return super().__call__(*args, **fields)
        except ValidationError as error:
            raise explain(error, cls.__name__, fields) from None


class Settings(BaseModel, metaclass=_Checked):
    """Immutable, with no unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key in data:
            cls.check_key(str(key))
        # A key with nothing after it, as in "intent:", means the default.
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def check_key(cls, key: str) -> None:
        if key not in cls.key_names():
            raise BadKey(key, f"unknown key. {did_you_mean(key, cls.key_names())}")

    @classmethod
    def parse(cls, data: Any, name: str) -> Self:
        """Validate data from the file ``name``."""
        try:
            return cls.model_validate(plain(data))
        except ValidationError as error:
            raise explain(error, name, data) from None

    def written(self) -> dict[str, Any]:
        """As a file would hold it."""
        return self.model_dump(by_alias=True, exclude_defaults=True)


class BadKey(ValueError):
    """A fault of one key, which the message can then point to."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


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
    if value not in get_args(choices):
        raise ValueError(f'no {what} is called "{value}". {did_you_mean(str(value), get_args(choices))}')
    return value


def _problem(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is needed. Add it."
    if error["type"] in ("model_type", "dict_type"):
        return "this needs keys and values, as in {key: value}."
    return f"{error['msg'].replace('Input should', 'this should')}, not {str(error['input'])[:60]!r}."


def _line(data: Any, path: Sequence[str | int]) -> int | None:
    line = None
    for step in path:
        try:
            line, data = data.lc.data[step][0] + 1, data[step]
        except (AttributeError, KeyError, TypeError):
            break
    return line
