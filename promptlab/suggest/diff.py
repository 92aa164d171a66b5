"""The difference between two prompts: by word, by line, and as edits that can be undone one by one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher, unified_diff
from itertools import pairwise, takewhile, zip_longest

from promptlab.cases.chats import Messages, input_text
from promptlab.inputs.filling import is_jinja
from promptlab.inputs.forms import ROLE_LINE, read_form
from promptlab.redaction import redact
from promptlab.report.page import Span

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\s+|.")
_SENTENCE_END = re.compile(
    r"(?<=[^\W\d]{2}[.!?] )(?=[^a-z\s])|(?<=\w[\d)\"'][.!?] )(?=[A-Z])|(?<=[。！？])(?=\S)"
)
_BLOCK = re.compile(r"\{%[-+]?\s*(if|for|macro|call|filter|with|raw|set(?![^%]*=))\b")
_BLOCK_END = re.compile(r"\{%[-+]?\s*end")
_TAGS = [("{{", "}}"), ("{%", "%}"), ("{#", "#}")]
_MAX_CELLS = 4_000_000
_REWORDED = 0.4


def count_words(text: str) -> int:
    """Punctuation on its own, such as a bullet or a Chinese comma, is no word."""
    return sum(any(map(str.isalnum, word)) for word in _WORD.findall(text))


def line_diff(old: str, new: str) -> str:
    return "\n".join(unified_diff(old.splitlines(), new.splitlines(), "baseline", "candidate", lineterm=""))


def word_diff(old: str, new: str) -> list[Span]:
    """Lines are matched first, which keeps long prompts quick and the result readable."""
    # A key could lie across several spans, where nothing would recognise it.
    before, after = redact(old).splitlines(keepends=True), redact(new).splitlines(keepends=True)
    spans: list[Span] = []
    for tag, i, j, k, m in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        removed, added = "".join(before[i:j]), "".join(after[k:m])
        spans += [("same", removed)] if tag == "equal" else _changed_words(removed, added)
    return [span for span in spans if span[1]]


def _changed_words(old: str, new: str) -> list[Span]:
    if old.endswith("\n") and new.endswith("\n"):
        shared = min(len(text) - len(text.rstrip("\n")) for text in (old, new))
        return [*_changed_words(old[:-shared], new[:-shared]), ("same", old[-shared:])]
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    if len(before) * len(after) > _MAX_CELLS:
        return [("removed", old), ("added", new)]
    spans: list[Span] = []
    removed = added = ""
    for tag, i, j, k, m in SequenceMatcher(str.isspace, before, after, autojunk=False).get_opcodes():
        was, now = "".join(before[i:j]), "".join(after[k:m])
        if tag == "equal" and (was.strip(" ") or not (removed or added)):
            spans += [("removed", removed), ("added", added), ("same", was)]
            removed = added = ""
        else:
            removed, added = removed + was, added + now
    return [*spans, ("removed", removed), ("added", added)]


@dataclass(frozen=True)
class Edit:
    """One sentence or line that was added, removed, reworded or moved, and the candidate without that."""

    removed: str
    added: str
    undone: str

    @property
    def moved(self) -> bool:
        return self.removed == self.added

    @property
    def text(self) -> str:
        if self.moved:
            return f"(moved) {self.added}"
        if self.removed and self.added:
            return f"{self.removed} → {self.added}"
        return self.added or f"(removed) {self.removed}"


def split_edits(old: str, new: str) -> list[Edit]:
    """Each undone edit is a whole prompt in the form of the new one."""
    was, form = read_form(old), read_form(new)
    before, after = was.messages, form.messages
    if form.kind == "prompty" and was.kind in ("json", "yaml"):
        before = [{"role": "system", "content": "".join(f"{m['role']}:\n{m['content']}\n" for m in before)}]
    edits = []
    for at, removed, added in _changed_messages(before, after):
        head, tail = after[:at], after[at + len(added) :]
        if _reworded(removed, added):
            for edit in _text_edits(removed[0]["content"], added[0]["content"], turns=form.kind == "prompty"):
                undone = form.written([*head, added[0] | {"content": edit.undone}, *tail])
                edits.append(replace(edit, undone=undone))
        else:
            undone = form.written([*head, *removed, *tail])
            edits.append(Edit(input_text(removed or None), input_text(added or None), undone))
    return edits


def _reworded(removed: Messages, added: Messages) -> bool:
    """Whether one message became another that differs only in its text."""
    if len(removed) != 1 or len(added) != 1:
        return False
    texts = all(isinstance(message.get("content"), str) for message in [*removed, *added])
    return texts and removed[0] | {"content": ""} == added[0] | {"content": ""}


def _changed_messages(before: Messages, after: Messages) -> Iterator[tuple[int, Messages, Messages]]:
    """Each change as its position in ``after``, the messages that were there, and those that are."""
    matcher = SequenceMatcher(None, list(map(str, before)), list(map(str, after)), autojunk=False)
    for tag, i, j, k, m in matcher.get_opcodes():
        while tag != "equal" and (i < j or k < m):
            if i < j and k < m and before[i]["role"] == after[k]["role"]:
                gone, come = 1, 1
            elif m - k >= j - i:
                gone, come = 0, _exchange(after[k:m])
            else:
                gone, come = _exchange(before[i:j]), 0
            yield k, before[i : i + gone], after[k : k + come]
            i, k = i + gone, k + come


def _exchange(messages: Messages) -> int:
    """How many messages go together: an example's question is no use without its answer."""
    return 1 + len(list(takewhile(lambda message: message["role"] in ("assistant", "tool"), messages[1:])))


def _text_edits(old: str, new: str, *, turns: bool) -> list[Edit]:
    after = _sentences(new, turns)
    changes = _changes(_sentences(old, turns), after)
    lifted = {was.strip(): number for number, (_, was, now) in enumerate(changes) if not now}
    edits, moved = [], set()
    for at, was, now in changes:
        if not was and (origin := lifted.pop(now.strip(), None)) is not None:
            # Undoing half of a move would blame it for a sentence that both prompts have.
            home, was, _ = changes[origin]
            rest, home = after[:at] + after[at + 1 :], home - (home > at)
            undone = _joined(rest[:home], was, "", rest[home:])
            moved.add(origin)
        else:
            undone = _joined(after[:at], was, now, after[at + bool(now) :])
        edits.append(Edit(was.strip(), now.strip(), undone))
    return [edit for number, edit in enumerate(edits) if number not in moved]


def _changes(before: list[str], after: list[str]) -> list[tuple[int, str, str]]:
    """Each change as its position in ``after``, the sentence that was there, and the one that is."""
    matcher = SequenceMatcher(None, [s.strip() for s in before], [s.strip() for s in after], autojunk=False)
    changes = []
    for tag, i, j, position, end in matcher.get_opcodes():
        for was, now in _paired(before[i:j], after[position:end]) if tag != "equal" else []:
            changes.append((position, was, now))
            position += bool(now)
    return changes


def _sentences(text: str, turns: bool) -> list[str]:
    """Pieces that join up to the text again, each with the space that follows it."""
    lines = re.findall(r"\s*\S[^\n]*(?:\s*\n)?", text)
    pieces: list[str] = []
    jinja = is_jinja(text)
    for sentence in (part for line in lines for part in _SENTENCE_END.split(line) if part.strip()):
        # Half of a Jinja block, or a speaker with nothing to say, cannot be undone alone.
        if pieces and (
            (jinja and _is_open(pieces[-1])) or (turns and ROLE_LINE.fullmatch(pieces[-1].strip()))
        ):
            pieces[-1] += sentence
        else:
            pieces.append(sentence)
    return pieces


def _is_open(text: str) -> bool:
    blocks = len(_BLOCK.findall(text)) - len(_BLOCK_END.findall(text))
    return blocks > 0 or any(text.rfind(start) > text.rfind(end) for start, end in _TAGS)


def _paired(removed: list[str], added: list[str]) -> list[tuple[str, str]]:
    """Each sentence with its rewording, the likest first; between those, in order; the rest alone."""
    old, new = ([set(_WORD.findall(sentence.lower())) for sentence in side] for side in (removed, added))
    alike = sorted(
        (-likeness, i, k)
        for i, was in enumerate(old)
        for k, now in enumerate(new)
        if (likeness := 2 * len(was & now) / (len(was) + len(now))) >= _REWORDED
    )
    anchors = [(-1, -1), (len(removed), len(added))]
    for _, i, k in alike:
        if all((i - row) * (k - column) > 0 for row, column in anchors):
            anchors.append((i, k))
    pairs: list[tuple[str, str]] = []
    for (i, k), (j, m) in pairwise(sorted(anchors)):
        pairs += zip_longest(removed[i + 1 : j], added[k + 1 : m], fillvalue="")
        pairs += zip(removed[j : j + 1], added[m : m + 1], strict=True)
    return pairs


def _joined(head: list[str], was: str, now: str, tail: list[str]) -> str:
    start, gap = "".join(head), now[len(now.rstrip()) :]
    if was and now:
        return start + was.rstrip() + gap + "".join(tail)
    if now:
        # The line break after the last sentence of a line belongs to the line.
        ends_line = start and not start.endswith("\n") and ("\n" in gap or not tail)
        return (start.rstrip() + gap if ends_line else start) + "".join(tail)
    if start and not start[-1].isspace():
        start += "\n"
    if tail and not was[-1].isspace():
        was += "\n"
    return start + was + "".join(tail)
