"""The difference between two prompts: by word, by line, and as edits that can be undone one by one."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher, unified_diff
from itertools import pairwise, zip_longest

from promptlab.redaction import redact
from promptlab.report.page import Span

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|\s+|.")
_SENTENCE_END = re.compile(
    r"(?<=[^\W\d]{2}[.!?] )(?=[^a-z\s])|(?<=\w[\d)\"'][.!?] )(?=[A-Z])|(?<=[。！？])(?=\S)"
)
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
    after = _sentences(new)
    changes = _changes(_sentences(old), after)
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


def _sentences(text: str) -> list[str]:
    """Pieces that join up to the text again, each with the space that follows it."""
    lines = re.findall(r"\s*\S[^\n]*(?:\s*\n)?", text)
    return [sentence for line in lines for sentence in _SENTENCE_END.split(line) if sentence.strip()]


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
    return (
        start + "\n" * bool(start[-1:].strip()) + was + "\n" * bool(tail and was[-1].strip()) + "".join(tail)
    )
