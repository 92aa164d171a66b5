"""Settings that explain their faults in the user's terms, and those of a model and of the gate."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.redaction import redact_error

HOSTED_MODEL = "openai/gpt-5.4-2026-03-05"
"""The example that messages give."""
HOSTED_JUDGE = f"judge: {{name: {HOSTED_MODEL}}}"
VERSION = 1
"""Of the experiment file and the file of saved dimensions."""

# Listed here, so that a typo is caught without the seconds that importing litellm takes.
_LITELLM_SETTINGS = """
    stop logit_bias logprobs response_format tools tool_choice parallel_tool_calls functions function_call
    reasoning_effort thinking verbosity user safety_identifier safety_settings service_tier store metadata
    prediction modalities prompt_cache_key prompt_cache_retention web_search_options api_version
    deployment_id organization base_model model_id keep_alive extra_body extra_headers drop_params
    allowed_openai_params cache_control_injection_points
""".split()  # noqa: SIM905
_NUMERIC_SETTINGS = """
    temperature top_p top_k min_p seed max_tokens max_completion_tokens presence_penalty frequency_penalty
    repetition_penalty top_logprobs num_ctx
""".split()  # noqa: SIM905
_PROVIDER_PREFIXES = ("aws_", "vertex_", "azure_")
_SECRET_KEY = re.compile(
    r"api[-_]?key|[-_]key(_id)?$|secret|password|credentials|[-_]token$|auth|cookie", re.I
)
_SECRET_INSIDE = re.compile(r'(api[-_]?key|secret|password|authorization|access[-_]?token)": "', re.I)
_NO_KEYS = "keys never go in a file. Put it in an environment variable and name that in api_key_env."
_COMMA_IN_NUMBER = "Write decimals with a point, as in 0.5, and no thousands separator."


def _plain_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this should be a number, not true or false.")
    if isinstance(value, str) and re.fullmatch(r"[-+\d.]*,[\d.,]+", value.strip()):
        raise ValueError(f'"{value}" has a comma. {_COMMA_IN_NUMBER}')
    return value


NUMBER = BeforeValidator(_plain_number)
Share = Annotated[float, NUMBER, Field(ge=0, le=1)]
Amount = Annotated[float, NUMBER, Field(ge=0)]
Limit = Annotated[int, NUMBER, Field(ge=0)]
Count = Annotated[int, NUMBER, Field(gt=0)]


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
            raise _explain(error, name, fields) from None

    # Only a direct call passes through it, so errors in nested settings keep their whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for key, value in data.items():
            name = str(key)
            # Between braces a comma ends a value, and YAML takes the rest for a key with no value.
            if value is None and name.isdigit():
                raise BadKey(name, f"a comma has split a number. {_COMMA_IN_NUMBER}")
            if value is None and not name.isidentifier():
                raise BadKey(
                    name, "a comma has split a text, or a colon lacks its space. Put text in quotes."
                )
            cls.check_key(name)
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
            raise _explain(error, name, data) from None

    def written(self) -> dict[str, Any]:
        """As a file would hold it."""
        return self.model_dump(by_alias=True, exclude_defaults=True, exclude_none=True)


class Versioned(Settings):
    """The settings of a whole file."""

    version: int = VERSION

    # It runs before the check of the keys, since a newer file may have keys that are new too.
    @model_validator(mode="before")
    @classmethod
    def _readable(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and str(data.get("version") or VERSION) != str(VERSION):
            raise BadKey("version", f"this promptlab reads version {VERSION}. Upgrade promptlab.")
        return data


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
    for kind in (bool, str, int, float):
        if isinstance(data, kind):
            return kind(data)
    return data


def _explain(error: ValidationError, name: str, data: Any) -> PromptlabError:
    # An unknown key is often the cause of a missing one, so it goes first.
    first = min(error.errors(), key=lambda e: e["type"] == "missing")
    cause = first.get("ctx", {}).get("error")
    path = [*first["loc"], *([cause.key] if isinstance(cause, BadKey) else [])]
    steps = "".join(f"[{step + 1}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    line = _line(data, path)
    where = ", ".join(filter(None, [f"{name} line {line}" if line else name, steps]))
    return PromptlabError(redact_error(f"{where}: {cause or _problem(first)}"))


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
        except AttributeError, KeyError, TypeError:
            break
    return line


class Model(Settings):
    """A model and how to call it. Other keys are litellm's own settings, and go into each request."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1)
    api_base: str | None = None
    api_key_env: str | None = None
    timeout: Annotated[float, NUMBER, Field(gt=0)] | None = None
    concurrency: Count | None = None
    rpm: Count | None = None
    tpm: Count | None = None
    input_cost_per_token: Amount | None = None
    output_cost_per_token: Amount | None = None
    verdict: Literal["reason", "probability"] | None = None
    """How a judge gives its verdict: after a written reason, or as the odds of one token."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return {"name": data} if isinstance(data, str) else data
        return {k: _number(k, v) if k in _NUMERIC_SETTINGS and v is not None else v for k, v in data.items()}

    @field_validator("name")
    @classmethod
    def _own_names(cls, name: str) -> str:
        return re.sub("^local$|^local/|^openai/", lambda found: found[0].lower(), name.strip(), flags=re.I)

    @classmethod
    def check_key(cls, key: str) -> None:
        known = [*cls.key_names(), *_LITELLM_SETTINGS, *_NUMERIC_SETTINGS]
        if key in known:
            return
        if key.lower() in known:
            raise BadKey(key, f'keys are lower case. Write "{key.lower()}".')
        if _SECRET_KEY.search(key):
            raise BadKey(key, _NO_KEYS)
        if not key.startswith(_PROVIDER_PREFIXES):
            hint = 'Did you mean "api_base"?' if "url" in key else did_you_mean(key, known)
            raise BadKey(key, f"unknown key. {hint} A server's own settings go under extra_body.")

    @field_validator("api_base")
    @classmethod
    def _plain_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password or re.search("key|token|secret", parts.query, re.I):
            raise ValueError(
                "the address holds a key. Put it in an environment variable and name that in api_key_env."
            )
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError('give a whole address, such as "http://127.0.0.1:8000/v1".')
        return url.rstrip("/")

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str) -> str:
        # Some keys are valid names too, but they are long and mix cases with digits.
        if not name.isidentifier() or (len(name) > 24 and not name.isupper() and not name.islower()):
            raise ValueError(
                "give the name of an environment variable, such as MY_API_KEY, not the key itself."
            )
        return name

    @model_validator(mode="after")
    def _usable_settings(self) -> Self:
        headers = self.settings.get("extra_headers", {})
        if not isinstance(headers, Mapping) or any(_SECRET_KEY.search(str(name)) for name in headers):
            raise BadKey(
                "extra_headers", "give names and values, and no key: name its variable in api_key_env."
            )
        try:
            json.dumps(self.settings, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"settings must be plain JSON values: {error}.") from error
        for key in ("extra_body", "metadata"):
            if _SECRET_INSIDE.search(json.dumps(self.settings.get(key))):
                raise BadKey(key, _NO_KEYS)
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def local(self) -> bool:
        return self.name == "local" or self.name.startswith("local/")

    @property
    def self_hosted(self) -> bool:
        return self.name.startswith("openai/") and self.api_base is not None


def _number(key: str, value: Any) -> Any:
    # Providers refuse "0.5" in quotes, or worse, ignore it.
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadKey(key, f'"{value}" is not a number. Write one such as 0.5, with no comma.')
    return value


class Thresholds(Settings):
    """The gate's limits."""

    acceptable_variance: Share = 0.8
    min_mean: Share = 0.85
    max_ks: Share = 0.15
    max_std_increase: Share = 0.10
    max_flagged: Limit | None = None
    chance: Annotated[float, NUMBER, Field(ge=0.001, le=1)] = 0.01
