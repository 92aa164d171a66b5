"""The forms of a prompt: plain text, a list of chat messages in JSON or YAML, and Prompty.

The text alone tells the form, so a prompt keeps it in a saved run, in `text:` and under any file name.
"""

import io
import json
import re
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from promptlab.cases.cells import dig
from promptlab.cases.chats import SPEAKERS, SYSTEM, Messages, as_chat, message_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError

ROLE_LINE = re.compile(
    r"^[ \t]*#?[ \t]*(system|developer|user|assistant|\{\{[^{}\n]*role[^{}\n]*\}\})(\[.*\])?[ \t]*:[ \t]*$",
    re.IGNORECASE | re.MULTILINE,
)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(\n|$)", re.DOTALL)
_PROMPTY_KEY = re.compile(r"^(model:\s*[\n{]|(inputs|sample|template):)", re.MULTILINE)
_SPEAKER = rf"""["']?(?i:{"|".join(SPEAKERS)})(?=["']|[ \t]*([,}}\]#\n]|$))"""
_MESSAGE = rf"""(\b(role|type|from)["']?\s*:\s*|[\[-]\s*\[\s*){_SPEAKER}"""
_AS_JSON = re.compile(
    rf"\s*(\[\s*[\[{{]|\{{.*\"(messages|prompt)\"\s*:\s*\[)(?=.*{_MESSAGE}|\s*{_SPEAKER})", re.S
)
_AS_YAML = re.compile(r"(\s*(#.*|---)\n)*\s*(- +[{\[]? *[\"']?\w+[\"']?[:,] |[\w-]+:\s)")
_SETTINGS = re.compile("model|tool|temperature|top_|max_|response_?format|reasoning|config", re.IGNORECASE)
_ABOUT = re.compile("name|description|version|id|type|tags|labels|meta|author|test|evaluators|commit", re.I)


@dataclass(frozen=True)
class Form:
    kind: Literal["text", "prompty", "json", "yaml"]
    messages: Messages
    """Text is one message. So is the body of a Prompty file, whose turns are known only once it is filled."""
    header: Any = None
    """What the file holds around its messages: Prompty's front matter as text, or else an object."""

    @property
    def wording(self) -> str:
        """What the prompt says, without its file's syntax."""
        labels = ["" if m["role"] in SYSTEM else f"{m['role']}: " for m in self.messages]
        return "\n".join(label + message_text(m) for label, m in zip(labels, self.messages, strict=True))

    @property
    def settings(self) -> dict[str, Any]:
        """The model's settings that the file names."""
        header = self.header
        if self.kind == "prompty":
            header = parse_yaml(header.strip().strip("-"), "the prompt's front matter")
        if not isinstance(header, dict):
            return {}
        return {key: value for key, value in header.items() if _SETTINGS.match(str(key))}

    def written(self, messages: Messages) -> str:
        """A prompt of this form, with other messages."""
        if self.kind in ("text", "prompty") and len(messages) < 2:
            return (self.header or "") + "".join(message["content"] for message in messages)
        document: Any = messages
        if isinstance(self.header, dict):
            document = self.header | {"messages" if "messages" in self.header else "prompt": messages}
        if self.kind != "yaml":
            return json.dumps(document, ensure_ascii=False, indent=2) + "\n"
        from ruamel.yaml import YAML
        from ruamel.yaml.scalarstring import walk_tree

        yaml, out = YAML(), io.StringIO()
        yaml.width = 10**9
        document = deepcopy(document)
        # Text of several lines is written as a block, as people write it.
        walk_tree(document)
        yaml.dump(document, out)
        return out.getvalue()


def read_form(text: str, owner: str = "", *, strict: bool = False) -> Form:
    """A chat that cannot be read is an error if ``strict``, and otherwise text, as while it is typed."""
    front = _FRONT_MATTER.match(text)
    if front and re.search(r"^\w+:", front[0], re.MULTILINE):
        body = text[front.end() :]
        if ROLE_LINE.search(body) or _PROMPTY_KEY.search(front[0]):
            return Form("prompty", [{"role": "system", "content": body}], front[0])
    try:
        if chat := _chat(text, owner):
            return chat
    except PromptlabError:
        if strict:
            raise
    return Form("text", [{"role": "system", "content": text}])


def check_file(path: Path, text: str) -> None:
    """Refuse a file whose name promises messages, and which would be sent as raw text."""
    suffix = path.suffix.lower()
    holds_messages = suffix in (".json", ".yaml", ".yml") and re.search(_MESSAGE, text) and "content" in text
    if read_form(text).kind == "text" and (holds_messages or suffix == ".prompty"):
        raise PromptlabError(
            f"{path}: its messages cannot be read. Remove any comment or code fence around them, and start a "
            "Prompty file with its front matter. To send the file as it stands, rename it to .txt."
        )


def _chat(text: str, owner: str) -> Form | None:
    if re.search(r"""^\s*"?(input_variables|template_format)"?:""", text, re.MULTILINE):
        raise PromptlabError(f"{owner} is another tool's saved template. Keep only its text or its messages.")
    listed = re.search(r"\A(\s*(#.*|---)\n)*\s*- |^(messages|prompt):\s*[\n\[]", text, re.MULTILINE)
    kind: Literal["json", "yaml"] = "json"
    if _AS_JSON.match(text):
        try:
            document = json.loads(text, strict=False)
        except ValueError as error:
            raise PromptlabError(
                f"{owner} looks like chat messages, but is not valid JSON ({error}). Correct it, and keep "
                "placeholders and Jinja inside the quotation marks."
            ) from None
    elif (
        listed and _AS_YAML.match(text) and re.search(_MESSAGE, text) and re.search(r"content|value|\[", text)
    ):
        kind, document = "yaml", parse_yaml(text, owner, keep_text=True)
    else:
        return None
    header = document if isinstance(document, dict) else None
    messages = as_chat(dig(header, "messages") or dig(header, "prompt") if header else document, owner)
    if not messages:
        return None
    rest = [key for key in header or () if key not in ("messages", "prompt")]
    if unread := [key for key in rest if not _SETTINGS.match(str(key)) and not _ABOUT.match(str(key))]:
        raise PromptlabError(f'{owner}: "{unread[0]}" would not be sent. Make it a message, or remove it.')
    for message in messages:
        if message["role"] not in SPEAKERS:
            raise PromptlabError(
                f'{owner} has a message from "{message["role"]}". Use system, user, assistant or tool.'
            )
    return Form(kind, messages, header)
