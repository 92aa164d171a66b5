"""What is asked of a model, what comes back, and the ways that can fail."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, Self

import orjson

from promptlab.files import digest
from promptlab.inputs.prompts import Messages
from promptlab.inputs.settings import Model

TIMEOUT = 120.0
ON_OWN_MACHINE = ("ollama", "ollama_chat", "lm_studio", "llamafile", "hosted_vllm", "docker_model_runner")
_TYPICAL_REPLY = 300


@dataclass(frozen=True)
class Request:
    """One call. ``defaults`` are our own settings, which give way to the user's and to a refusal."""

    model: Model
    messages: Messages
    repeat: int = 0
    defaults: dict[str, Any] = field(default_factory=dict)
    default_timeout: float = TIMEOUT
    salt: str = ""
    """Sets a gate run's answers apart from those of every other run."""
    pairs: tuple[tuple[str, str], ...] = ()
    """For the local entailment model, in place of messages."""
    keyed_by: Messages | None = None
    """Stands in for the messages in the cache key, where a part of them has no bearing on the result."""
    judging: bool = False
    quoted: tuple[str, ...] = ()
    """The answers under judgment. A verdict that is copied from one of them is not the judge's."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.defaults | self.model.settings

    @property
    def is_call(self) -> bool:
        """The entailment model is cached for speed, but like a rule it counts against no budget."""
        return not self.pairs

    @property
    def timeout(self) -> float:
        return self.model.timeout or self.default_timeout

    @cached_property
    def key(self) -> str:
        """The cache key: all that shapes the reply, and nothing that only shapes its delivery."""
        model = [self.model.name, endpoint(self.model), self.settings]
        return digest([*model, self.keyed_by or self.messages, self.pairs, self.repeat, self.salt], 64)

    @cached_property
    def kind(self) -> str:
        """Calls of one kind cost about the same."""
        return digest([self.model.name, self.model.settings, self.judging])

    @cached_property
    def input_tokens(self) -> int:
        """An estimate, at four bytes a token."""
        sent = f"{self.messages}{self.pairs}{self.settings.get('tools', '')}"
        return len(sent.encode(errors="replace")) // 4

    @property
    def output_limit(self) -> int | None:
        limit = self.settings.get("max_completion_tokens") or self.settings.get("max_tokens")
        return limit if isinstance(limit, int) else None

    @property
    def output_tokens(self) -> int:
        """An estimate. A verdict is a sentence or two and an answer a few paragraphs."""
        typical = _TYPICAL_REPLY // 3 if self.judging else _TYPICAL_REPLY
        return min(self.output_limit or typical, typical)


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's reply. ``model`` is the version that it named; None is unknown, never zero."""

    text: str
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    cost: float | None = None
    latency: float | None = None
    truncated: bool = False
    dropped: str = ""
    """Our own settings that the model refused, separated by commas."""
    cached: bool = False
    message: dict[str, Any] | None = None
    """The assistant's whole message, with its reasoning and its tool calls' ids, as it can be sent back."""
    time: float = 0.0
    """When it was fetched, in seconds since the epoch. The first version of the cache kept neither."""
    logprobs: dict[str, float] | None = None
    """The likeliest first tokens and their log-probabilities, if they were asked for and given."""
    parsed: Any = None
    """An instance of the model that ``Session.ask`` was given as ``reply``."""
    saving: float = 0.0
    """What the prompt caching that we asked for took off ``cost``, which stays what the prompt costs."""

    @property
    def paid(self) -> float | None:
        return None if self.cost is None else self.cost - self.saving

    @property
    def unanswered(self) -> bool:
        """It ended before the answer began, which is not the same as choosing to say nothing."""
        return self.truncated and not self.text.strip()

    def to_json(self) -> str:
        return orjson.dumps(self, default=str).decode()

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**orjson.loads(text))


UNKNOWN_COST = Reply("")
Kind = Literal["transient", "timeout", "rate_limit", "refused_default", "permanent"]


class CallError(Exception):
    """One call failed, and the run goes on. What must stop a run is a PromptlabError.

    With a ``wait``, even of 0, the server is busy. ``billed`` holds the usage of a call that was paid for.
    """

    def __init__(
        self,
        message: str,
        kind: Kind = "permanent",
        wait: float | None = None,
        setting: str = "",
        billed: Reply | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.kind, self.wait, self.setting = message, kind, wait, setting
        self.billed = UNKNOWN_COST if kind == "timeout" else billed


class InvalidReply(ValueError):
    """A judge's reply that does not hold the verdict that was asked for."""


class Sender(Protocol):
    """Where a request is carried out: at a provider, through Dask workers, or on the keyless models."""

    remote: bool
    """A remote call may be billed, and its server's limits have to be found out."""
    capacity: int
    """The most calls at once."""

    def prepare(self, model: Model) -> None:
        """Check the model's settings before anything is paid for."""

    async def send(self, request: Request) -> Reply: ...

    def close(self) -> None: ...


def provider(model: Model) -> str:
    prefix, slash, _ = model.name.partition("/")
    if slash:
        return prefix
    return "anthropic" if prefix.startswith("claude") else "openai"


def endpoint(model: Model) -> str:
    """The address that the user chose, in the experiment or in the provider's usual variables."""
    if model.api_base or model.local:
        return model.api_base or ""
    prefix = provider(model).upper().removesuffix("_CHAT")
    return os.environ.get(f"{prefix}_BASE_URL") or os.environ.get(f"{prefix}_API_BASE") or ""


def own_server(model: Model) -> bool:
    """Such a server may queue what it has no room for, or cut a prompt that is too long."""
    return bool(endpoint(model)) or provider(model) in ON_OWN_MACHINE
