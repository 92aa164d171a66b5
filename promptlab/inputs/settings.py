"""The parts of an experiment: the models, and the gate's limits."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from promptlab.errors import did_you_mean
from promptlab.inputs.schema import NUMBER, BadKey, Settings

HOSTED_MODEL = "openai/gpt-5.4-2026-03-05"
"""The example that messages give."""
HOSTED_JUDGE = f"judge: {{name: {HOSTED_MODEL}}}"

Share = Annotated[float, NUMBER, Field(ge=0, le=1)]
Amount = Annotated[float, NUMBER, Field(ge=0)]
Limit = Annotated[int, NUMBER, Field(ge=0)]
Count = Annotated[int, NUMBER, Field(gt=0)]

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
_LITELLM_SETTINGS += _NUMERIC_SETTINGS
_PROVIDER_PREFIXES = ("aws_", "vertex_", "azure_")
_SECRET_KEY = re.compile(
    r"api[-_]?key|[-_]key(_id)?$|secret|password|credentials|[-_]token$|auth|cookie", re.I
)
_SECRET_INSIDE = re.compile(r'(api[-_]?key|secret|password|authorization|access[-_]?token)": "', re.I)
_NO_KEYS = "keys never go in a file. Put it in an environment variable and name that in api_key_env."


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
        if key in cls.key_names() or key in _LITELLM_SETTINGS:
            return
        if key.lower() in cls.key_names() + _LITELLM_SETTINGS:
            raise BadKey(key, f'keys are lower case. Write "{key.lower()}".')
        if _SECRET_KEY.search(key):
            raise BadKey(key, _NO_KEYS)
        if not key.startswith(_PROVIDER_PREFIXES):
            hint = (
                'Did you mean "api_base"?'
                if "url" in key
                else did_you_mean(key, cls.key_names() + _LITELLM_SETTINGS)
            )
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
