"""The send itself: the openai SDK for a self-hosted server, and litellm for every provider."""

import asyncio
import atexit
import copy
import functools
import logging
import os
import re
import time
import warnings
from dataclasses import replace
from typing import Any

from promptlab.errors import PromptlabError
from promptlab.inputs.settings import Model
from promptlab.models import loop
from promptlab.models.request import ON_OWN_MACHINE, CallError, Reply, Request, endpoint
from promptlab.models.responses import read_completion, read_failure
from promptlab.redaction import treat_as_secret

_NO_KEY = "none"
_LITELLM_ONLY = (
    "drop_params",
    "allowed_openai_params",
    "base_model",
    "api_version",
    "extra_body",
    "extra_headers",
)
# Given no key of their own, litellm sends these the user's OpenAI key.
_OPENAI_LIKE = ("custom_openai", "openai_like", "aiohttp_openai", "text-completion-openai")
_FINISH_REASON = re.compile(r"""finish_reason["']?\s*[:=]\s*["']\w""")


@functools.cache
def import_litellm() -> Any:
    # Left alone, the import fetches a price list and loads any .env file that it finds.
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    # Its log quotes providers' errors, and those can quote a key.
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
    # Some of its adapters make pydantic warn about litellm's own types, which no user can act on.
    warnings.filterwarnings("ignore", ".*`ReadOnly` qualifier", UserWarning, "pydantic")
    # It builds each call's coroutine on a thread, so a call that is cancelled early leaves one behind.
    warnings.filterwarnings("ignore", r"coroutine '\w+\.(a|async_)completion\w*' was never", RuntimeWarning)
    atexit.register(loop.run_at_exit, litellm.close_litellm_async_clients)
    return litellm


def prepare(model: Model) -> None:
    """Import the client and check the name and the key, before anything is paid for."""
    key = _named_key(model)
    if model.self_hosted:
        _sdk_client()
        return
    if (keys := _missing_keys(model)) and not key:
        raise PromptlabError(
            f"{model.name} needs an API key. Set {' or '.join(keys)} in the environment, or name another "
            "variable in the model's api_key_env."
        )


def _missing_keys(model: Model) -> list[str]:
    """The variables that could hold the provider's key, if it needs one and none does."""
    provider, found = _provider(model.name)
    keyless_server = provider in ON_OWN_MACHINE or (model.api_base and provider in ("openai", *_OPENAI_LIKE))
    if keyless_server or (provider.startswith("azure") and _has_login("AZURE_")):
        return []
    missing = import_litellm().validate_environment(model.name)["missing_keys"]
    # CI sets a secret that it withholds to the empty string, which litellm takes for a key.
    prefix = f"{provider.upper()}_"
    blank = f"{prefix}API_KEY" in os.environ and not found and not _has_login(prefix)
    # litellm does not check every provider, but at its own address each of them needs a key.
    unchecked = _stand_in_key(model) is not None and not endpoint(model)
    keys = [name for name in missing if name.endswith("_API_KEY")]
    return keys or [f"{prefix}API_KEY"] * (blank or unchecked)


def _has_login(prefix: str) -> bool:
    return any(
        name.startswith(prefix) and name.endswith(("KEY", "TOKEN", "SECRET", "CLIENT_ID")) and value.strip()
        for name, value in list(os.environ.items())
    )


async def send(request: Request) -> Reply:
    """One attempt, within its deadline."""
    started = time.monotonic()
    try:
        # The libraries' own timeouts restart with every byte, so a trickling reply outlasts them.
        async with asyncio.timeout(request.timeout):
            body = await (_through_sdk if request.model.self_hosted else _through_litellm)(request)
    except TimeoutError:
        message = (
            f"{request.model.name} did not reply within {request.timeout:g} s. "
            "If it is slow, raise its `timeout`."
        )
        raise CallError(message, "timeout") from None
    except PromptlabError:
        raise
    except Exception as error:
        # The original can hold the key, so it is not chained.
        raise read_failure(error, request) from None
    return replace(read_completion(body, request), latency=time.monotonic() - started)


def _named_key(model: Model) -> str | None:
    if model.api_key_env is None:
        return None
    treat_as_secret(model.api_key_env)
    if not (key := os.environ.get(model.api_key_env, "").strip()):
        raise PromptlabError(
            f"{model.name} takes its key from {model.api_key_env}, which is not set. "
            "Set it in the environment."
        )
    if not (key.isascii() and key.isprintable()):
        raise PromptlabError(
            f"The key in {model.api_key_env} has a line break or a character that no key has. Copy it again."
        )
    return key


@functools.cache
def _sdk_client() -> tuple[Any, dict[str, Any]]:
    """One client for all servers, and headers that blank out what it took from the environment."""
    import openai

    client = openai.AsyncOpenAI(
        api_key=_NO_KEY, max_retries=0, timeout=None, http_client=openai.DefaultAioHttpClient()
    )
    atexit.register(loop.run_at_exit, client.close)
    harmless = ("accept", "content-type", "user-agent")
    return client, {
        name: openai.omit
        for name in [*client.default_headers, "Authorization"]
        if name.lower() not in harmless
    }


async def _through_sdk(request: Request) -> Any:
    (client, headers), model, settings = _sdk_client(), request.model, request.settings
    if key := _named_key(model):
        headers = headers | {"Authorization": f"Bearer {key}"}
    body = {name: value for name, value in settings.items() if name not in _LITELLM_ONLY}
    body |= {"model": model.name.removeprefix("openai/"), "messages": request.messages}
    # A plain post skips the SDK's typed conversion of both ends, which costs more than the send.
    return await client.post(
        f"{model.api_base}/chat/completions",
        cast_to=object,
        body=body | settings.get("extra_body", {}),
        options={"headers": headers | settings.get("extra_headers", {})},
    )


async def _through_litellm(request: Request) -> Any:
    # Some providers' adapters edit these in place, which would change the cache keys of later calls.
    model, (messages, settings) = request.model, copy.deepcopy((request.messages, request.settings))
    exchange: dict[str, Any] = {}
    response = await import_litellm().acompletion(
        model=model.name,
        messages=messages,
        api_base=model.api_base,
        api_key=_named_key(model) or _stand_in_key(model),
        timeout=request.timeout + 5,
        max_retries=0,
        num_retries=0,
        logger_fn=exchange.update,
        **settings,
    )
    body = response.model_dump(warnings=False)
    # litellm reports "stop" where the server gave no reason, so a lost reply would pass for an empty one.
    for choice in body.get("choices") or []:
        if choice["message"].get("content") is None and choice["finish_reason"] == "stop":
            original = str(exchange.get("original_response"))
            if "choices" in original and not _FINISH_REASON.search(original):
                choice["finish_reason"] = None
    return body


def _provider(name: str) -> tuple[str, str | None]:
    """litellm's provider for this name, and the key that it found for it."""
    try:
        _, provider, key, _ = import_litellm().get_llm_provider(name)
    except Exception:
        raise PromptlabError(
            f'No provider is known for the model "{name}". Write it as provider/model, such as '
            '"openai/gpt-4o-2024-08-06", or use "local".'
        ) from None
    return provider, key


def _stand_in_key(model: Model) -> str | None:
    """A key of no value, wherever litellm would otherwise send the user's OpenAI key to someone else."""
    provider, found = _provider(model.name)
    if provider == "openai":
        return _NO_KEY if model.api_base else None
    exposed = provider in _OPENAI_LIKE or provider in import_litellm().openai_compatible_providers
    own = found or os.environ.get(f"{provider.upper()}_API_KEY")
    return _NO_KEY if exposed and not own and provider != "azure_ai" else None
