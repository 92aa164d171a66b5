"""Reading what a provider sent back, reply or error. Both senders share it."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import Any

from promptlab.cases.cells import as_text
from promptlab.errors import PromptlabError
from promptlab.models.request import CallError, Reply, Request
from promptlab.redaction import encodable, map_strings, redact_error

LONGEST_WAIT = 600

_CASE_FAULT = re.compile(
    r"context.?(length|window|size)|too long|content.?(policy|filter|management)|moderation|flagged", re.I
)
# OpenAI's 429 for one request that is larger than the whole limit per minute.
_NEVER_FITS = re.compile(r"request too large for", re.I)
_UNREACHABLE = re.compile(r"Cannot connect to host|Connection error\.|Server disconnected")
_NO_CREDIT = re.compile(r"insufficient.?quota|credit balance|billing.?hard|budget.{0,12}exceeded", re.I)
_QUOTA = re.compile(r"exceeded your current quota|quota.{0,12}exhausted", re.I)
_PASSING = re.compile(r"retry|per.?minute", re.I)
_REFUSED = re.compile(
    r"support|not allowed|not permitted|unknown|unrecogni[sz]ed|invalid|must be|may only|deprecated", re.I
)
_NAMED_AS = {
    "response_format": r"response.?format|json.?(schema|mode)|structured.?output|grammar|response.?schema"
}
_ANSWER_KEYS = ("role", "content", "tool_calls", "function_call")
# What client libraries add to a message, which is no part of the answer.
_ASIDE_KEYS = (
    *("id", "type", "name", "refusal", "annotations", "audio", "images", "provider_specific_fields"),
    *(
        "reasoning",
        "reasoning_content",
        "thinking",
        "thinking_blocks",
        "reasoning_items",
        "reasoning_details",
    ),
    *("model", "usage", "stop_reason", "stop_sequence", "status"),
)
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


def read_completion(body: Any, request: Request) -> Reply:
    """A chat completion as a Reply. A refusal, an empty text and tool calls are all answers."""
    try:
        choice = body["choices"][0]
        message, usage = choice["message"], body.get("usage") or {}
        extras = message.get("provider_specific_fields") or {}
        native = (choice.get("provider_specific_fields") or {}).get("native_finish_reason")
        finish = {
            str(r).lower() for r in (choice.get("finish_reason"), choice.get("native_finish_reason"), native)
        }
        refusal = message.get("refusal") or extras.get("refusal")
        text = answer_text({key: message.get(key) for key in _ANSWER_KEYS}) or encodable(refusal or "")
        if message.get("reasoning_content"):
            # Whoever took the reasoning out left the blank line that followed it.
            text = text.lstrip()
        never_began = message.get("content") is None and not choice.get("finish_reason")
        still_reasoning = _reasoning_is_open(message.get("content"))
        whole = {key: value for key, value in message.items() if value is not None}
        reply = Reply(
            text,
            body.get("model") or None,
            int(usage.get("prompt_tokens") or 0) or None,
            int(usage.get("completion_tokens") or 0) if usage.get("prompt_tokens") else None,
            int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
            truncated=bool(finish & _CUT_OFF) or (not text and (never_began or still_reasoning)),
            logprobs=_first_logprobs(choice),
            message=map_strings({"role": "assistant", "content": None} | whole, encodable),
        )
    except (LookupError, TypeError, AttributeError, ValueError):
        shown = redact_error(str(body))[:200]
        raise CallError(f"{request.model.name} sent no completion: {shown}", "transient") from None
    if finish & _BROKE_OFF:
        raise CallError(f"{request.model.name} broke off its reply.", "transient")
    if "content_filter" in finish and not refusal and "refusal" not in finish:
        raise CallError(f"{request.model.name} withheld its reply under its content policy.")
    return reply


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
        return (
            _content(value) if isinstance(value, Mapping) and value.keys() == {"content"} else as_text(value)
        )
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


def read_failure(error: Exception, request: Request) -> Exception:
    """Classify by status, since the libraries' exception classes share no useful base."""
    status = getattr(error, "status_code", None)
    # litellm reports a connection that failed as the server's 500.
    status = None if status == 500 and _UNREACHABLE.search(str(error)) else status
    text, name = " ".join(redact_error(str(error)).split()), request.model.name
    if status is None and error.__cause__:
        text += f" {redact_error(str(error.__cause__))}"
    said = f"{name} at {request.model.api_base}" if request.model.api_base else name
    said += f" answered {status}: {text[:400]}" if status else f" could not be reached: {text[:400]}"
    wait = _retry_after(error)
    # This goes first, since such an error can quote the case, and a case can say anything.
    if (status in (400, 403, 413, 422) and _CASE_FAULT.search(text)) or _NEVER_FITS.search(text):
        return CallError(said)
    if (
        _NO_CREDIT.search(text)
        or status == 402
        or (_QUOTA.search(text) and not wait and not _PASSING.search(text))
    ):
        return _fatal(said, "Add credit or raise the quota with the provider")
    if status == 429:
        too_long = wait is not None and wait > LONGEST_WAIT
        return (
            _fatal(said, f"It asks for a wait of {wait:.0f} s. Wait")
            if too_long
            else CallError(said, "rate_limit", wait)
        )
    if status in (401, 403):
        variable = request.model.api_key_env
        where = f"in {variable}" if variable else "(name its environment variable in the model's api_key_env)"
        return _fatal(said, f"Check the key {where} and its access to this model")
    if status in (404, 405):
        return _fatal(said, "Check the model's name and its api_base, which usually ends in /v1")
    # Some servers report a feature that they lack as a fault of their own.
    lacking = status in (500, 501) and "support" in text.lower()
    if lacking and isinstance(refused := _refused_setting(text, said, request), CallError):
        return refused
    if status is None or status in (408, 409) or not 400 <= status < 500:
        return CallError(said, "transient", wait)
    return _refused_setting(text, said, request) or CallError(said)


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


def _retry_after(error: Exception) -> float | None:
    response = getattr(error, "response", None)
    headers = getattr(error, "litellm_response_headers", None) or getattr(response, "headers", None) or {}
    found = {name.lower(): value for name, value in headers.items()}
    with suppress(KeyError, ValueError):
        return max(0.0, float(found["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(found["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(found["retry-after"]).timestamp() - time.time())
    return None
