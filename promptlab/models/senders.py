"""The send itself: a plain post for a self-hosted server or else litellm, here or on Dask workers."""

import asyncio
import atexit
import copy
import functools
import importlib.util
import logging
import os
import re
import time
import urllib.request
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any
from urllib.parse import parse_qs, urlsplit

from promptlab.errors import PromptlabError, import_extra
from promptlab.inputs.settings import HOSTED_MODEL, Model
from promptlab.models import loop
from promptlab.models.budget import listed, price
from promptlab.models.request import ON_OWN_MACHINE, CallError, Reply, Request, endpoint, provider
from promptlab.models.responses import decoded, read_completion, read_exception, read_failure, read_usage
from promptlab.models.waiting import deadline
from promptlab.redaction import conceal, disguise, reveal, treat_as_secret

_NO_KEY = "none"
_LITELLM_ONLY = ("drop_params", "allowed_openai_params", "base_model", "api_version")
# Given no key of their own, litellm sends these the user's OpenAI key.
_OPENAI_LIKE = ("custom_openai", "openai_like", "aiohttp_openai", "text-completion-openai")
_FINISH_REASON = re.compile(r"""finish_reason["']?\s*[:=]\s*["']\w""")
_LOGIN_PACKAGES = {"vertex_ai": ("google.auth", "google-auth"), "bedrock": ("boto3", "boto3")}
_DAY = 24 * 3600
_openings: Counter[int] = Counter()


@functools.cache
def import_litellm() -> Any:
    # Left alone, it fetches a price list and other files from GitHub, and loads any .env that it finds.
    os.environ.setdefault("LITELLM_OFFLINE_MODE", "True")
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
    # The first use of this registers its own clean-up, which closes clients on the wrong loop. Ours must be
    # registered later, to run first.
    _ = litellm.in_memory_llm_clients_cache
    atexit.register(loop.run_at_exit, litellm.close_litellm_async_clients)
    return litellm


@functools.cache
def _loading() -> Future[Any]:
    return loop.on_thread(import_litellm)


async def loaded() -> None:
    """Wait for an import of litellm that is under way. Two threads that import one package can fail."""
    if _loading.cache_info().currsize and not _loading().done():
        await loop.shielded(asyncio.wrap_future(_loading()))


def prepare(model: Model) -> None:
    """Check the name and the login before anything is paid for. Other calls go on while litellm loads."""
    key = _named_key(model)
    importlib.import_module("aiohttp")
    if model.self_hosted:
        return
    _address(model)
    _check_login_package(model)
    loading, usual = _loading(), os.environ.get(f"{provider(model).upper()}_API_KEY", "").strip()
    if (key or usual) and model.name.count("/") == 1 and listed(model):
        return
    loading.result()
    if (keys := _missing_keys(model)) and not key:
        raise PromptlabError(
            f"{model.name} needs an API key. Set {' or '.join(keys)} in the environment, or name another "
            "variable in the model's api_key_env."
        )


def _check_login_package(model: Model) -> None:
    needed = _LOGIN_PACKAGES.get(provider(model))
    if provider(model).startswith("azure") and not model.api_key_env:
        given = {name.removeprefix("AZURE_") for name, value in os.environ.items() if value}
        keyless = not given & {"API_KEY", "OPENAI_API_KEY", "AI_API_KEY", "AD_TOKEN"}
        if keyless and given & {"CLIENT_SECRET", "USERNAME"}:
            needed = ("azure.identity", "azure-identity")
    if needed:
        try:
            importlib.import_module(needed[0])
        except ImportError:
            raise PromptlabError(f"{model.name} needs a package to log in: pip install {needed[1]}") from None


def _address(model: Model) -> dict[str, Any]:
    """litellm would append its path to the address's query."""
    base, _, query = (model.api_base or "").partition("?")
    fields = parse_qs(query)
    if provider(model).startswith("azure") and fields.keys() == {"api-version"}:
        return {"api_base": base, "api_version": fields["api-version"][0]}
    if query:
        raise PromptlabError(
            f'{model.name}: litellm cannot use an api_base with "?{query}". Remove that, or write the name '
            "as openai/MODEL if the server speaks OpenAI's protocol."
        )
    return {"api_base": model.api_base}


def _missing_keys(model: Model) -> list[str]:
    """The variables that could hold the provider's key, if it needs one and none does."""
    host, found = _provider(model.name)
    keyless_server = host in ON_OWN_MACHINE or (model.api_base and host in ("openai", *_OPENAI_LIKE))
    if keyless_server or (host.startswith("azure") and _has_login("AZURE_")):
        return []
    missing = import_litellm().validate_environment(model.name)["missing_keys"]
    # CI sets a secret that it withholds to the empty string, which litellm takes for a key.
    prefix = f"{host.upper()}_"
    blank = f"{prefix}API_KEY" in os.environ and not found and not _has_login(prefix)
    # litellm does not check every provider, but at its own address each of them needs a key.
    unchecked = _stand_in_key(model) is not None and not endpoint(model)
    keys = [name for name in missing if name.endswith("_API_KEY")]
    if not keys and (blank or unchecked):
        return [f"{prefix}API_KEY"]
    return keys


def _has_login(prefix: str) -> bool:
    return any(
        name.startswith(prefix) and name.endswith(("KEY", "TOKEN", "SECRET", "CLIENT_ID")) and value.strip()
        for name, value in list(os.environ.items())
    )


async def send(request: Request) -> Reply:
    """One attempt, within its deadline."""
    model = request.model
    if not model.self_hosted:
        await loaded()
    started = time.monotonic()
    try:
        # The libraries' own timeouts restart with every byte, so a trickling reply outlasts them.
        async with deadline(endpoint(model) or provider(model), request.timeout):
            reply = await (_post if model.self_hosted else _through_litellm)(request)
    except TimeoutError:
        message = (
            f"{model.name} did not reply within {request.timeout:g} s. If it is slow, raise its `timeout`."
        )
        raise CallError(message, "timeout") from None
    except CallError, PromptlabError:
        raise
    except Exception as error:
        # The original can hold the key, so it is not chained.
        raise read_exception(error, request) from None
    return replace(reply, latency=time.monotonic() - started)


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
def _client(process: int) -> Any:
    import aiohttp

    client = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    atexit.register(loop.run_at_exit, client.close)
    return client


@functools.cache
def _route(api_base: str) -> dict[str, Any]:
    """aiohttp would find the proxy itself, but on a thread for each call, and with the logins in .netrc."""
    parts, proxies = urlsplit(api_base), urllib.request.getproxies()
    route: dict[str, Any] = {
        "url": parts._replace(path=f"{parts.path.rstrip('/')}/chat/completions").geturl()
    }
    if not urllib.request.proxy_bypass(parts.netloc):
        route["proxy"] = proxies.get(parts.scheme) or proxies.get("all")
    if parts.scheme == "https":
        route["ssl"] = importlib.import_module("httpx2").create_ssl_context()
    return route


async def _post(request: Request) -> Reply:
    model = request.model
    body = {name: value for name, value in request.settings.items() if name not in _LITELLM_ONLY}
    headers = {name: str(value) for name, value in body.pop("extra_headers", {}).items()}
    if key := _named_key(model):
        headers["Authorization"] = f"Bearer {key}"
    own = body.pop("extra_body", {})
    body |= {"model": model.name.removeprefix("openai/"), "messages": request.messages} | own
    async with _client(os.getpid()).post(**_route(model.api_base), json=body, headers=headers) as response:
        text = (await response.read()).decode(errors="replace")
    if not response.ok:
        raise read_failure(response.status, text, response.headers, request)
    return read_completion(decoded(text), request)


async def _through_litellm(request: Request) -> Reply:
    # Some providers' adapters edit these in place, which would change the cache keys of later calls.
    model, (messages, settings) = request.model, copy.deepcopy((request.messages, request.settings))
    caching = _prompt_caching(request)
    exchange: dict[str, Any] = {}
    try:
        response = await import_litellm().acompletion(
            model=model.name,
            messages=messages,
            api_key=_named_key(model) or _stand_in_key(model),
            timeout=_DAY,
            max_retries=0,
            num_retries=0,
            logger_fn=exchange.update,
            **_address(model) | caching | settings,
        )
    except Exception:
        # A body that litellm cannot read may still have been billed.
        if read_usage(original := decoded(exchange.get("original_response"))).input_tokens:
            return read_completion(original, request)
        raise
    body = response.model_dump(warnings=False)
    # litellm reports "stop" where the server gave no reason, so a lost reply would pass for an empty one.
    for choice in body.get("choices") or []:
        if choice["message"].get("content") is None and choice["finish_reason"] == "stop":
            original = str(exchange.get("original_response"))
            if "choices" in original and not _FINISH_REASON.search(original):
                choice["finish_reason"] = None
    # Its price knows tiers, long inputs and reasoning. Only the user's own comes before it.
    own_price = model.input_cost_per_token is not None or model.output_cost_per_token is not None
    cost = None if own_price else response._hidden_params.get("response_cost") or None
    reply = read_completion(body, request, cost)
    if caching and cost and (full := price(model, reply.input_tokens or 0, reply.output_tokens or 0)):
        return replace(reply, cost=full, saving=full - cost)
    return reply


def _prompt_caching(request: Request) -> dict[str, Any]:
    """Anthropic caches only when asked, and charges to do so: ask for a long system prompt that recurs."""
    first = request.messages[0]
    if "claude" not in request.model.name or first["role"] != "system":
        return {}
    opening = f"{request.model.name}{request.settings.get('tools', '')}{first['content']}"
    if len(opening) // 4 < listed(request.model).get("prompt_cache_min_tokens", inf):
        return {}
    _openings[hash(opening)] += 1
    if _openings[hash(opening)] == 1 or "cache_control_injection_points" in request.settings:
        return {}
    return {"cache_control_injection_points": [{"location": "message", "index": 0}]}


def _provider(name: str) -> tuple[str, str | None]:
    """litellm's provider for this name, and the key that it found for it."""
    try:
        _, host, key, _ = import_litellm().get_llm_provider(name)
    except Exception:
        raise PromptlabError(
            f'No provider is known for the model "{name}". Write it as provider/model, such as '
            f'"{HOSTED_MODEL}", or use "local".'
        ) from None
    return host, key


def _stand_in_key(model: Model) -> str | None:
    """A key of no value, wherever litellm would otherwise send the user's OpenAI key to someone else."""
    host, found = _provider(model.name)
    if host == "openai":
        return _NO_KEY if model.api_base else None
    exposed = host in _OPENAI_LIKE or host in import_litellm().openai_compatible_providers
    own = found or os.environ.get(f"{host.upper()}_API_KEY")
    return _NO_KEY if exposed and not own and host != "azure_ai" else None


_WORKER_GRACE = 60
_CALLS_PER_WORKER = 256


class Direct:
    """Sends from this process."""

    remote, capacity = True, 1024

    def prepare(self, model: Model) -> None:
        prepare(model)

    async def send(self, request: Request) -> Reply:
        return await send(request)

    def close(self) -> None:
        """There is nothing to close: clients live as long as the process."""


class Cluster(Direct):
    """Hands each send to a Dask worker. The cache, the limits and the budget stay with the driver."""

    def __init__(self, dask: Any) -> None:
        distributed = import_extra("distributed", "dask")
        self._owned = isinstance(dask, str)
        try:
            self._client = distributed.Client(dask, timeout=10, set_as_default=False) if self._owned else dask
            self.capacity = _CALLS_PER_WORKER * len(_answered(self._client.nthreads))
        except (OSError, ValueError, AttributeError) as error:
            raise PromptlabError(
                f"Cannot use the Dask scheduler {dask}: {error}. Give a Client or its address."
            ) from None
        if not self.capacity:
            self.close()
            raise PromptlabError(f"The Dask scheduler {dask} has no workers. Start some, then run again.")

    def prepare(self, model: Model) -> None:
        # Keys come from each worker's own environment, and so never cross the network.
        # A worker that is restarting cannot be asked, and that is no reason to stop.
        outcomes = _answered(lambda: self._client.run(_prepare_worker, model, on_error="return"))
        for outcome in outcomes.values():
            if isinstance(outcome, PromptlabError | ImportError):
                raise PromptlabError(f"On a Dask worker: {outcome}")

    async def send(self, request: Request) -> Reply:
        here = asyncio.get_running_loop()
        ended, patience, future = asyncio.Event(), request.timeout + _WORKER_GRACE, None
        try:
            # By default Dask would merge calls with equal arguments.
            future = self._client.submit(_send_on_worker, request, pure=False)
            future.add_done_callback(lambda _: here.call_soon_threadsafe(ended.set))
            async with deadline("dask", patience):
                await ended.wait()
                outcome = await loop.in_thread(future.result, patience)
        except Exception as error:
            raise CallError(f"The Dask cluster lost this call: {error!r}", "timeout") from None
        finally:
            if future is not None:
                future.release()
        if isinstance(outcome, Exception):
            raise outcome
        concealed, disguised = outcome
        return Reply.from_json(reveal(concealed) or disguised)

    def close(self) -> None:
        if self._owned:
            with suppress(TimeoutError):
                loop.on_thread(self._client.close).result(5)


def _answered(question: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Dask would wait for ever for a scheduler or a worker that has stopped answering."""
    try:
        return loop.on_thread(question).result(_WORKER_GRACE)
    except OSError as error:
        raise PromptlabError(
            f"The Dask cluster did not answer ({error!r}). Check its scheduler and workers, then run again."
        ) from None


async def _prepare_worker(model: Model) -> None:
    await loop.in_thread(prepare, model)
    await loaded()


def _send_on_worker(request: Request) -> tuple[str, str] | Exception:
    # The call only waits, so it gives up its place among the worker's few threads.
    import_extra("distributed", "dask").secede()
    try:
        reply = asyncio.run_coroutine_threadsafe(send(request), loop.event_loop()).result()
    except (CallError, PromptlabError) as error:
        return error  # Raised, it would be logged by the worker as a fault of its own.
    # The driver restores a key that it has too. It could not hide any other, so it gets a stand-in for that.
    text = reply.to_json()
    return conceal(text), disguise(text)
