"""Chat messages, tools and choices as other tools spell them, in the one form that is sent."""

import json
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from promptlab.cases.cells import as_text, dig, structured, texts_of
from promptlab.errors import PromptlabError

Messages = list[dict[str, Any]]

SYSTEM = ("system", "developer")
SPEAKERS = {name: name for name in (*SYSTEM, "user", "assistant", "tool", "function")}
SPEAKERS |= {"human": "user"} | dict.fromkeys(["ai", "gpt", "chatgpt", "bot", "model"], "assistant")
# Where a message keeps its speaker, its text and its other fields.
_FORMS = (
    ("from", "value", ""),  # ShareGPT
    ("type", "data.content", "data"),  # LangChain's messages_to_dict
    ("id.-1", "kwargs.content", "kwargs"),  # LangChain's dumps, where the speaker is a class
    ("type", "content", ""),  # LangChain's model_dump
    ("0", "1", ""),  # LangChain's pairs
)
# Fine-tuning files and DeepEval keep these in a turn, and providers refuse them.
_NOT_SENT = {"weight", "user_id", "retrieval_context", "tools_called", "additional_metadata"}


def as_message(item: Any) -> dict[str, Any] | None:
    if isinstance(item, dict) and "role" in item:
        # Parquet gives every message every field, and providers refuse the null ones.
        kept = {key: value for key, value in item.items() if value is not None and key not in _NOT_SENT}
        if not {"content", "tool_calls", "function_call"} & set(kept):
            return None
        if not isinstance(kept.get("content", ""), list):
            kept["content"] = as_text(kept["content"]) if "content" in kept else None
        return kept | {"role": SPEAKERS.get(str(item["role"]).strip().lower(), item["role"])}
    for speaker, text, others in _FORMS:
        role = SPEAKERS.get(str(dig(item, speaker)).lower().removesuffix("chunk").removesuffix("message"))
        if role and dig(item, text) is not None:
            fields = dig(item, others)
            calls = [_call(call) for call in dig(fields, "tool_calls") or []]
            extras = {"tool_calls": calls or None, "tool_call_id": dig(fields, "tool_call_id")}
            return as_message({"role": role, "content": dig(item, text), **extras})
    return None


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call.get("name"), "arguments": as_text(call.get("args", {}))}
    return call if "function" in call else {"id": call.get("id"), "type": "function", "function": function}


def as_chat(cell: Any, where: str) -> Messages | None:
    """The messages in a cell, or None if it holds something else."""
    value = structured(cell)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        return None
    # LangChain logs a batch of one chat.
    if len(value) == 1 and isinstance(value[0], list) and not as_message(value[0]):
        value = value[0]
    messages = [message for item in value if (message := as_message(item))]
    if messages and len(messages) < len(value):
        raise PromptlabError(
            f'{where}: a chat message is incomplete or has an unknown speaker. Give each a "role" and a '
            '"content".'
        )
    return messages or None


def as_history(cell: Any, where: str) -> Messages | None:
    pairs = structured(cell)
    paired = isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    if paired and not all(map(as_message, pairs)):
        # Alpaca and Gradio keep each question with its answer.
        cell = [list(turn) for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True)]
    return as_chat(cell, where)


def as_tools(cell: Any, where: str) -> list[dict[str, Any]] | None:
    tools = structured(cell)
    if not isinstance(tools, list) or not all(dig(t, "name") or dig(t, "function.name") for t in tools):
        return None
    wrapped = []
    # The round trip gives plain numbers, which every client can send.
    for tool in json.loads(json.dumps(tools)):
        bare = {key.replace("input_schema", "parameters"): tool[key] for key in tool if key != "type"}
        wrapped.append(tool if "function" in tool else {"type": "function", "function": bare})
    return wrapped


def as_choices(cell: Any, where: str) -> str | None:
    """A line for each choice, under its own label or else a letter."""
    choices = structured(cell)
    if isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    elif isinstance(dig(choices, "label"), list) and isinstance(dig(choices, "text"), list):
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if not isinstance(choices, dict) or any(len(str(k)) > 2 or isinstance(choices[k], dict) for k in choices):
        return None
    return "\n".join(f"{label}) {as_text(text)}" for label, text in choices.items())


def turn_text(message: Mapping[str, Any]) -> str:
    """An assistant's turn, spelled as an answer under test would be."""
    said = message_text({"content": message.get("content")})
    functions = [dig(call, "function") for call in message.get("tool_calls") or []]
    calls = [
        {"name": function.get("name"), "arguments": structured(function.get("arguments")) or {}}
        for function in filter(None, [*functions, message.get("function_call")])
    ]
    if not calls:
        return said
    return as_text({"tool_calls": calls} | ({"content": said} if said else {}))


def input_text(input: object) -> str:
    """A case's input as text, with chat messages as a transcript."""
    if not isinstance(input, list) or not input or not all(dig(item, "role") for item in input):
        return as_text(input)
    if not any("content" in item for item in input):
        return as_text(input)
    return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in input)


def message_text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    shown = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    return "\n".join(texts_of([*shown, message.get("tool_calls")]))


EXTRAS = {"history": as_history, "choices": as_choices, "tools": as_tools}
"""The roles that are sent beside the input, each with the reader of its cells."""
