"""The difference between two prompts: by word, by line, and as edits that can be undone one by one."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher, unified_diff
from typing import Literal

Span = tuple[Literal["same", "removed", "added"], str]

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\s+|.")
_SENTENCE_END = re.compile(
    r"(?<=[^\W\d]{2}[.!?] )(?=[^a-z\s])|(?<=\w[\d)\"'][.!?] )(?=[A-Z])|(?<=[。！？])(?=\S)"
)
_MAX_CELLS = 4_000_000


def count_words(text: str) -> int:
    """Punctuation on its own, such as a bullet or a Chinese comma, is no word."""
    return sum(any(map(str.isalnum, word)) for word in _WORD.findall(text))


def line_diff(old: str, new: str) -> str:
    return "\n".join(unified_diff(old.splitlines(), new.splitlines(), "baseline", "candidate", lineterm=""))


def word_diff(old: str, new: str) -> list[Span]:
    """Lines are matched first, which keeps long prompts quick and the result readable."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    spans: list[Span] = []
    for tag, i, j, k, m in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        removed, added = "".join(before[i:j]), "".join(after[k:m])
        spans += [("same", removed)] if tag == "equal" else _changed_words(removed, added)
    return [span for span in spans if span[1]]


def _changed_words(old: str, new: str) -> list[Span]:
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
    """One sentence or line that was added, removed or reworded, and the candidate without that edit."""

    removed: str
    added: str
    undone: str

    @property
    def text(self) -> str:
        if self.removed and self.added:
            return f"{self.removed} → {self.added}"
        return self.added or f"(removed) {self.removed}"


def split_edits(old: str, new: str) -> list[Edit]:
    before, after = _sentences(old), _sentences(new)
    matcher = SequenceMatcher(None, [s.strip() for s in before], [s.strip() for s in after], autojunk=False)
    edits = []
    for tag, i, j, k, m in matcher.get_opcodes():
        if tag == "equal":
            continue
        position = k
        for was, now in _paired(before[i:j], after[k:m]):
            undone = _joined(after[:position], was, now, after[position + bool(now) :])
            edits.append(Edit(was.strip(), now.strip(), undone))
            position += bool(now)
    return edits


def _sentences(text: str) -> list[str]:
    """Pieces that join up to the text again, each with the space that follows it."""
    lines = re.findall(r"\s*\S[^\n]*(?:\s*\n)?", text)
    return [sentence for line in lines for sentence in _SENTENCE_END.split(line) if sentence]


def _paired(removed: list[str], added: list[str]) -> list[tuple[str, str]]:
    """A sentence with its rewording; the rest alone."""
    if not removed or not added:
        return [(was, "") for was in removed] + [("", now) for now in added]
    likeness, i, k = max(
        (SequenceMatcher(None, _WORD.findall(was), _WORD.findall(now)).ratio(), -i, -k)
        for i, was in enumerate(removed)
        for k, now in enumerate(added)
    )
    if likeness < 0.4 and len(removed) == len(added):
        return list(zip(removed, added, strict=True))
    i, k = -i, -k
    return [
        *_paired(removed[:i], added[:k]),
        (removed[i], added[k]),
        *_paired(removed[i + 1 :], added[k + 1 :]),
    ]


def _joined(head: list[str], was: str, now: str, tail: list[str]) -> str:
    start, gap = "".join(head), now[len(now.rstrip()) :]
    if was and now:
        return start + was.rstrip() + gap + "".join(tail)
    if now:
        # The line break after the last sentence of a line belongs to the line.
        ends_line = start and not start.endswith("\n") and ("\n" in gap or not tail)
        return (start.rstrip() + gap if ends_line else start) + "".join(tail)
    return (
        start + "\n" * bool(start[-1:].strip()) + was + "\n" * bool(tail and was[-1].strip()) + "".join(tail)
    )
