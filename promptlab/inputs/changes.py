"""What a prompt is for, and what kind of change was made to it."""

import re
from dataclasses import dataclass
from functools import cached_property

from promptlab.inputs.diff import Edit, count_words, split_edits

_TASK_SIGNS = {
    "chatbot": r"customer|support|chat|conversation|assistant|friendly|polite|客服|顾客|カスタマー",
    "RAG": r"\bcontext|retriev|\bdocuments?\b|passage|\bcit(e|ation)|\bsources?\b|knowledge base|检索|资料|文档|引用",
    "code": r"\bcode\b|\bbugs?\b|python|javascript|\bsql\b|pull request|\bdiff\b|refactor|programm|代码",
    "translation": r"translat|target language|翻译|翻訳",
    "summarisation": r"summar|tl;dr|abstract|key points|摘要|总结|要約",
    "agent": r"\btools?\b|\bagent\b|function call|\bactions?\b|工具",
}
# "Assistant" opens prompts of every kind, and a context alone suggests retrieval but does not prove it.
_TASK_WEIGHTS = {
    "chatbot": 1.0,
    "RAG": 1.1,
    "code": 1.3,
    "translation": 3.0,
    "summarisation": 3.0,
    "agent": 1.3,
}
_KIND_SIGNS = {
    "constraint": r"\b(never|must|only|always|avoid|do not|don't|at most|at least|no more than|under \d)|不要|必须|禁止|不得",
    "tone": r"\b(tone|friendl|warm|polite|formal|casual|empath|kind(ly|ness)?\b|apolog|courte|cheer)|语气|礼貌|友好",
    "examples": r"\bexamples?\b|\be\.g\.|^(q|a|input|output):|例如|示例",
    "output format": r"json|yaml|xml|markdown|bullet|\btable\b|format|heading|numbered|格式",
    "shorter": r"brief|concis|short|succinct|terse|\b(one|single) sentence|简洁|简短|簡潔",
    "longer": r"in detail|detailed|thorough|elaborat|step.by.step|in depth|comprehensive|longer|详细|詳し",
}
_WORD_LIMIT = re.compile(
    r"(?:at most|under|no more than|fewer than|less than|max(?:imum)?(?: of)?|up to|within|exceed) (\d+) words"
    r"|(\d+) words or (?:fewer|less)|不超过 ?(\d+) ?个?字|(\d+) ?字以内",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Change:
    """Two prompts and what can be read from them with no model. A side without a prompt is ""."""

    baseline: str
    candidate: str
    intent: str = ""
    has_context: bool = False

    @cached_property
    def edits(self) -> list[Edit]:
        return split_edits(self.baseline, self.candidate)

    @property
    def task(self) -> str:
        text = f"{self.baseline}\n{self.candidate}\n{self.intent}{' context' * self.has_context}".lower()
        scores = {
            task: len({found[0] for found in re.finditer(signs, text)}) * _TASK_WEIGHTS[task]
            for task, signs in _TASK_SIGNS.items()
        }
        return max(scores, key=scores.__getitem__) if any(scores.values()) else "other"

    @property
    def added(self) -> str:
        return "\n".join(edit.added for edit in self.edits)

    @property
    def removed(self) -> str:
        return "\n".join(edit.removed for edit in self.edits)

    @property
    def word_limit(self) -> int | None:
        """A limit on words that the edit or the intent states."""
        found = _WORD_LIMIT.search(f"{self.added}\n{self.intent}")
        return int(next(filter(None, found.groups()))) if found else None

    @cached_property
    def kinds(self) -> list[str]:
        """``shorter`` and ``longer`` are what is asked of the answers, or else what became of the prompt."""
        touched = f"{self.added}\n{self.removed}\n{self.intent}"
        kinds = [kind for kind in _KIND_SIGNS if kind not in ("shorter", "longer") and _shows(kind, touched)]
        growth = (count_words(self.candidate) + 1) / (count_words(self.baseline) + 1)
        by_size = ["longer"] if growth > 1.5 else ["shorter"] if growth < 1 / 1.5 else []
        return kinds + ([self.asks_for] if self.asks_for else by_size)

    @cached_property
    def asks_for(self) -> str | None:
        """Whether the edit asks for "shorter" or "longer" answers."""
        asked = f"{self.added}\n{self.intent}"
        if self.word_limit or _shows("shorter", asked):
            return "shorter"
        if _shows("longer", asked) or _shows("shorter", self.removed):
            return "longer"
        return "shorter" if _shows("longer", self.removed) else None


def _shows(kind: str, text: str) -> bool:
    return bool(re.search(_KIND_SIGNS[kind], text, re.IGNORECASE | re.MULTILINE))
