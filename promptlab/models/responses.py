"""Reading what a server sent, for both senders: a completion and the answer in it, or an error."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any

from promptlab.cases.cells import as_text
from promptlab.errors import PromptlabError
from promptlab.inputs.settings import Model
from promptlab.models.request import UNKNOWN_COST, CallError, Reply, Request, own_server, provider
from promptlab.redaction import encodable, map_strings, redact_error

_ANSWER_KEYS = ("role", "content", "tool_calls", "function_call")
# What client libraries add to a message, which is no part of the answer.
_ASIDE_KEYS = """
    id type name refusal annotations audio images provider_specific_fields model usage stop_reason status
    stop_sequence reasoning reasoning_content thinking thinking_blocks reasoning_items reasoning_details
""".split()  # noqa: SIM905
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_REASONING_BLOCKS = re.compile(r"(\s*<(think|thinking|reasoning)>.*?</\2>)+\s*", re.DOTALL)
# A sentence can begin with the tag's name, as in "<think> is a tag".
_UNCLOSED_BLOCK = re.compile(r"\s*<(think|thinking|reasoning)>(?! (is|tags?|blocks?|and|opens|marks)\b)")
_ENDS_MID_SENTENCE = re.compile(r"""([\w,:] +|[`"'“‘(\[])\Z""")
_FLATTENED = re.compile(
    r'\{"content": ".*</(think|thinking|reasoning)>.*"tool_calls": |\[\{.*"type": "thinking"'
)
_CUT_OFF = {"length", "max_tokens", "model_length", "model_context_window_exceeded"}
_BROKE_OFF = {"error", "abort", "aborted", "cancelled", "network_error", "insufficient_system_resource"}
# No tokenizer gets by with fewer tokens than a text has of these: a word, or three Asian characters.
_AT_LEAST_A_TOKEN = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,3}|\w{1,12}")
_SMALLEST_CONTEXT = 1024

LONGEST_WAIT = 600
_LOGINS = {
    "vertex_ai": "Log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    "bedrock": "Log in with `aws sso login`, or set AWS_PROFILE or AWS_BEARER_TOKEN_BEDROCK",
    "azure": "Check AZURE_API_KEY, AZURE_AD_TOKEN or the service principal's login",
}

_CASE_FAULT = re.compile(
    r"context.?(length|window|size)|too long|content.?(policy|filter|management)|moderation|flagged"
    r"|request blocked|blocked by.{0,20}guardrail|data.?inspection.?failed",
    re.I,
)
# OpenAI's 429 for one request that is larger than the whole limit per minute.
_NEVER_FITS = re.compile(r"request too large for", re.I)
_NO_CREDIT = re.compile(
    r"insufficient.?quota|credit.balance|no credits|billing.?hard|budget.{0,12}exceeded|arrearage"
    r"|API usage limit|spend(ing)?.?(limit|cap)|key limit exceeded",
    re.I,
)
_QUOTA = re.compile(r"exceeded your current quota|quota.{0,12}exhausted|free (tier|allocated quota)\b", re.I)
_DAILY = re.compile(r"per.?day", re.I)
# DashScope words its limit per minute as OpenAI words an empty account. Only its link or its code differs.
_THROTTLED = re.compile(r"#token-limit|(?<!free )allocated quota exceeded|per.?minute", re.I)
_BAD_KEY = re.compile(r"api.?key.{0,3}(expired|not valid|invalid)|incorrect api key", re.I)
_NO_LOGIN = re.compile(r"Credential|RefreshError|ClientAuthentication|SSO|TokenRetrieval|ProfileNotFound")
_REFUSED = re.compile(
    r"support|not allowed|not permitted|unknown|unrecogni[sz]ed|invalid|(must|should) be|may only|deprecated",
    re.I,
)
_NAMED_AS = {
    "response_format": r"response.?format|json.?(schema|mode)|structured.?output|grammar|response.?schema"
}
_WAIT_IN_BODY = re.compile(r"(?:retryDelay\W+|(?:try again|retry) in )((?:\d+(?:\.\d+)?(?:ms|[hms]))+)\b")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


def read_completion(body: Any, request: Request, cost: float | None = None) -> Reply:
    """A chat completion as a Reply. A refusal, an empty text and tool calls are all answers."""
    name, billed = request.model.name, replace(read_usage(body), cost=cost)
    try:
        choice = body["choices"][0]
        message = choice["message"]
        extras = message.get("provider_specific_fields") or {}
        native = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
        reasons = (choice.get("finish_reason"), choice.get("native_finish_reason"), native)
        finish = {str(reason).lower() for reason in (*reasons, extras.get("stop_reason"))}
        refusal = message.get("refusal") or extras.get("refusal")
        text = answer_text({key: message.get(key) for key in _ANSWER_KEYS}) or encodable(refusal or "")
        if message.get("reasoning_content"):
            # Whoever took the reasoning out left the blank line that followed it.
            text = text.lstrip()
        never_began = message.get("content") is None and not choice.get("finish_reason")
        still_reasoning = _reasoning_is_open(message.get("content"))
        whole = {key: value for key, value in message.items() if value is not None}
        reply = replace(
            billed,
            text=text,
            model=body.get("model") or None,
            truncated=bool(finish & _CUT_OFF) or (not text and (never_began or still_reasoning)),
            logprobs=_first_logprobs(choice),
            message=map_strings({"role": "assistant", "content": None} | whole, encodable),
        )
    except LookupError, TypeError, AttributeError, ValueError:
        shown = redact_error(str(body))[:200]
        raise CallError(f"{name} sent no completion: {shown}", "transient", billed=billed) from None
    if finish & _BROKE_OFF:
        raise CallError(f"{name} broke off its reply.", "transient", billed=billed)
    if "content_filter" in finish and not refusal and "refusal" not in finish:
        raise CallError(f"{name} withheld its reply under its content policy.", billed=billed)
    if prompt_was_cut(request, reply):
        raise CallError(
            f"{name} read only {reply.input_tokens:,} tokens of about {request.input_tokens:,}. Raise the "
            "server's context length: for Ollama, OLLAMA_CONTEXT_LENGTH or the model's num_ctx.",
            billed=billed,
        )
    return reply


def read_usage(body: Any) -> Reply:
    """The tokens that a body reports, whatever else is wrong with it."""
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        usage = body["usage"]
        cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        if read := int(usage["prompt_tokens"]):
            return Reply("", None, read, int(usage.get("completion_tokens") or 0), cached)
    return Reply("")


def prompt_was_cut(request: Request, reply: Reply) -> bool:
    """Ollama drops what does not fit, and only its count of tokens shows that."""
    read = (reply.input_tokens or 0) + reply.cached_tokens
    if not (_SMALLEST_CONTEXT <= read < request.input_tokens and own_server(request.model)):
        return False
    texts = [message["content"] for message in request.messages if isinstance(message.get("content"), str)]
    return read < 0.8 * len(_AT_LEAST_A_TOKEN.findall(" ".join(texts)))


def _first_logprobs(choice: Mapping[str, Any]) -> dict[str, float] | None:
    tokens = (choice.get("logprobs") or {}).get("content") or [{}]
    # Several tokens can spell the same text, and the likeliest of them comes first.
    top = reversed(tokens[0].get("top_logprobs") or [])
    return {
        encodable(each["token"]): float(each["logprob"]) for each in top if each["logprob"] is not None
    } or None


def without_stored_reasoning(reply: Reply) -> Reply:
    """The first version of the cache kept the reasoning in the text, and flattened some messages to JSON."""
    value = reply.text
    if _FLATTENED.match(value):
        with suppress(ValueError):
            value = json.loads(value)
    return replace(reply, text=answer_text(value), truncated=reply.truncated or _reasoning_is_open(value))


def answer_text(value: Any) -> str:
    """A chat message, a cell or whatever a function returned, as the text that is graded.

    Reasoning is left out. Tool calls lose their random ids, so that the same calls give the same text.
    """
    return encodable(_answer(value))


def _answer(value: Any) -> str:
    value = [_as_data(item) for item in value] if isinstance(value, list) else _as_data(value)
    if isinstance(value, str) or (_are_parts(value) and any(p["type"] in _REASONING_PARTS for p in value)):
        return _content({"content": value})
    if isinstance(value, list) and value and all(isinstance(v, dict) and "function" in v for v in value):
        value = {"tool_calls": value}
    if not isinstance(value, Mapping) or not ("tool_calls" in value or {"role", "content"} <= value.keys()):
        only_content = isinstance(value, Mapping) and value.keys() == {"content"}
        return _content(value) if only_content else as_text(value)
    calls = value.get("tool_calls") or ([value["function_call"]] if value.get("function_call") else [])
    # A function may put more beside the message, such as its sources.
    own = {
        key: item
        for key, item in value.items()
        if key not in (*_ANSWER_KEYS, *_ASIDE_KEYS) and item is not None
    }
    if not calls and not own and "role" in value:
        return _content(value)
    said = _content(value)
    text = {"content": said} if said else {}
    made = {"tool_calls": [_tool_call(call) for call in calls]} if calls or "role" not in value else {}
    return as_text(own | text | made)


def _as_data(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else value


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _content(message: Mapping[str, Any]) -> str:
    content: Any = message.get("content")
    if _are_parts(content):
        parts = [part for part in content if part["type"] not in _REASONING_PARTS]
        text = "".join(part.get("text") or "" for part in parts if part["type"] == "text")
        content = text or [part for part in parts if part["type"] != "text"] or ""
    return _after_reasoning(content) if isinstance(content, str) else as_text(content)


def _reasoning_is_open(content: Any) -> bool:
    return (
        isinstance(content, str)
        and bool(_UNCLOSED_BLOCK.match(content))
        and not _REASONING_BLOCKS.match(content)
    )


def _after_reasoning(text: str) -> str:
    if blocks := _REASONING_BLOCKS.match(text):
        text = text[blocks.end() :]
    if _reasoning_is_open(text):
        return ""
    # Some chat templates write the opening tag themselves, so the reply has only the closing one.
    before, tag, after = text.partition("</think>")
    if blocks or not tag or "<think>" in before:
        return text
    in_code = before.lstrip().startswith(("{", '["', "[{")) or before.count("```") % 2 == 1
    in_sentence = _ENDS_MID_SENTENCE.search(before) and not after.startswith("\n\n")
    return text if in_code or in_sentence else after.lstrip()


def _tool_call(call: Any) -> Any:
    call = _as_data(call)
    if not isinstance(call, Mapping):
        return call
    inner = call["function"] if isinstance(call.get("function"), Mapping) else call
    kept = {key: value for key, value in inner.items() if key not in ("id", "type") and value is not None}
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        kept["arguments"] = json.loads(kept["arguments"])
    return kept


def read_exception(error: BaseException, request: Request) -> Exception:
    """The libraries reword an error and change its status, so look under it for what the server sent."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    names = [type(cause).__name__ for cause in causes]
    if "HTTPStatusError" in names:
        response: Any = vars(causes[names.index("HTTPStatusError")])["response"]
        return read_failure(response.status_code, response.text, response.headers, request)
    if any(isinstance(cause, ImportError) for cause in causes):
        return _fatal(_said(request, "cannot be used", str(error)), "Install what it needs")
    if any(map(_NO_LOGIN.search, names)):
        return _fatal(_said(request, "has no login", str(error)), _login(request.model))
    status = getattr(error, "status_code", 500)
    # litellm reports a connection that failed as the server's 500.
    if status != 500:
        return read_failure(status, str(error), {}, request)
    unsent = any("Connector" in name or name == "ConnectError" for name in names)
    said = _said(request, "could not be reached", f"{error} {error.__cause__ or ''}")
    return CallError(said, "transient", billed=None if unsent else UNKNOWN_COST)


def read_failure(status: int, body: str, headers: Mapping[str, str], request: Request) -> Exception:
    """What an error means: wait, go on without a default of ours, miss one case, or stop the run."""
    found = decoded(body)
    text = " ".join(dict.fromkeys(_texts(found)))
    said = _said(request, f"answered {status}", text)
    headers = {name.lower(): value for name, value in headers.items()}
    wait = _retry_after(body, headers)
    # This goes first, since such an error can quote the case, and a case can say anything.
    if (status in (400, 403, 413, 422) and _CASE_FAULT.search(text)) or _NEVER_FITS.search(text):
        return CallError(said)
    if status == 429 and _DAILY.search(text):
        return _fatal(said, "The day's quota is used up. Wait for it, or raise it with the provider")
    passing = (status == 402 and wait is not None) or (status == 429 and _THROTTLED.search(text))
    if not passing and (status == 402 or _NO_CREDIT.search(text) or (_QUOTA.search(text) and wait is None)):
        return _fatal(said, "Add credit or raise the quota with the provider")
    if status in (402, 429):
        wait = _until_reset(headers) if wait is None else wait
        if wait is not None and wait > LONGEST_WAIT:
            return _fatal(said, f"It asks for a wait of {wait:.0f} s. Wait")
        return CallError(said, "rate_limit", wait)
    if status in (401, 403) or _BAD_KEY.search(text):
        return _fatal(said, _login(request.model))
    if status in (404, 405):
        return _fatal(said, "Check the model's name and its api_base, which usually ends in /v1")
    # Some servers report a feature that they lack as a fault of their own.
    lacking = status in (500, 501) and "support" in text.lower()
    if lacking and isinstance(refused := _refused_setting(text, said, request), CallError):
        return refused
    billed = read_usage(found)
    # A gateway that stopped waiting does not stop the model behind it.
    charged = billed if billed.input_tokens or status in (200, 408, 504, 524) else None
    if status in (408, 409) or not 400 <= status < 500:
        return CallError(said, "transient", (wait or 0.0) if status in (503, 529) else wait, billed=charged)
    return _refused_setting(text, said, request) or CallError(said, billed=charged)


def decoded(body: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(body)
    return body


def _texts(value: Any) -> Iterator[str]:
    """The words of a body of any shape, without the request that a validation error echoes as its input."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "input"]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _said(request: Request, what: str, text: str) -> str:
    model = request.model
    where = f"{model.name} at {model.api_base}" if model.api_base else model.name
    return f"{where} {what}: {' '.join(redact_error(encodable(text)).split())[:400]}"


def _login(model: Model) -> str:
    if model.api_key_env:
        return f"Check the key in {model.api_key_env} and its access to this model"
    key = "Check the key (name its environment variable in the model's api_key_env)"
    return f"{_LOGINS.get(provider(model), key)}, with access to this model"


def _refused_setting(text: str, said: str, request: Request) -> Exception | None:
    for setting in request.settings:
        if re.search(_NAMED_AS.get(setting, rf"\b{re.escape(setting)}\b"), text, re.I):
            if setting not in request.model.settings:
                return CallError(said, "refused_default", setting=setting)
            if _REFUSED.search(text):
                return _fatal(said, f"Change or remove the model's `{setting}`")
    return None


def _fatal(said: str, remedy: str) -> PromptlabError:
    return PromptlabError(f"{said}\n{remedy}, then run again. The replies so far are kept.")


def _retry_after(body: str, headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return max(map(_duration, _WAIT_IN_BODY.findall(body)), default=None)


def _until_reset(headers: Mapping[str, str]) -> float | None:
    """The wait for every limit that is used up, or if none says so, for the first to be reset."""
    resets = {name: _duration(text) for name, text in headers.items() if name.startswith("x-ratelimit-reset")}
    used_up = [
        wait for name, wait in resets.items() if headers.get(name.replace("reset", "remaining")) == "0"
    ]
    return max(used_up) if used_up else min(filter(None, resets.values()), default=None)


def _duration(text: str) -> float:
    """The seconds in "6m0s", "20ms" or "1.5", or until a moment in seconds or milliseconds since 1970."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|[hms]|)", text)
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > 1e12:
        seconds /= 1000
    return max(0.0, seconds - time.time()) if seconds > 1e9 else seconds
