"""An exchange as judges and people read it: with no reasoning, no call ids and no name of a side."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from promptlab.inputs.prompts import Messages
from promptlab.models.responses import answer_text
from promptlab.redaction import encodable
from promptlab.report.page import Turn


def said(message: Mapping[str, Any]) -> str:
    """What an assistant's message says to the user."""
    return answer_text({"role": "assistant", "content": message.get("content")})


def arguments_of(call: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if they are not a JSON object."""
    try:
        arguments = json.loads(call["function"]["arguments"].strip() or "{}")
    except ValueError, RecursionError:
        return None
    return arguments if isinstance(arguments, dict) else None


def turns_of(messages: Messages) -> list[Turn]:
    # Results are matched by their order, since some servers give every call the same id.
    results = (message["content"] for message in messages if message["role"] == "tool")
    turns = []
    for message in messages:
        calls = message.get("tool_calls") or []
        if message["role"] == "user":
            turns.append(Turn("User", message["content"]))
        elif message["role"] == "assistant" and (not calls or said(message).strip()):
            turns.append(Turn("Assistant", said(message)))
        turns += [Turn("Tool call", _call_text(call), next(results, "(It was not run.)")) for call in calls]
    return turns


def _call_text(call: Mapping[str, Any]) -> str:
    text = call["function"]["arguments"]
    if (arguments := arguments_of(call)) is not None:
        text = json.dumps(arguments, ensure_ascii=False, sort_keys=True)
    return encodable(f"{call['function']['name']}({text})")


def written(turns: Sequence[Turn]) -> str:
    """Every line of a text is quoted, so that no answer or result can pass for another turn."""
    lines = []
    for turn in turns:
        lines += [f"{turn.label}:", *_quoted(turn.text)]
        if turn.result is not None:
            lines += ["Tool result:", *_quoted(turn.result)]
    return "\n".join(lines)


def _quoted(text: str) -> list[str]:
    return [f"> {line}" for line in text.splitlines()]
