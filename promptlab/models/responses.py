"""Reading a completion, and the answer in it. Both senders share it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from promptlab.cases.cells import as_text
from promptlab.models.request import CallError, Reply, Request, own_server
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
    except (LookupError, TypeError, AttributeError, ValueError):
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
