"""What a prompt is for, and what kind of change was made to it."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

from promptlab.inputs.forms import read_form
from promptlab.report.page import Block, Diff, Facts, Text
from promptlab.report.result import Presentable
from promptlab.suggest.diff import Edit, count_words, line_diff, split_edits, word_diff

_TASK_SIGNS = {
    "chatbot": r"customer|support\b|chat|conversation|assistant|friendly|polite|help ?desk"
    r"|客服|顾客|客户|助手|カスタマー",
    "RAG": r"\bcontext|retriev|\bdocuments?\b|passage|excerpt|\bcit(e|ation)|\bsources\b|knowledge base"
    r"|search results|检索|资料|文档|引用|上下文",
    "code": r"(?<!promo )(?<!discount )(?<!zip )\bcode\b|\bbugs?\b|python|javascript|\bsql\b|pull request"
    r"|\bdiff\b|refactor|programm|代码|程序员|缺陷",
    "translation": r"translat|target language|翻译|翻訳|译成",
    "summarisation": r"summar|tl;dr|abstract|key points|摘要|总结|概括|要約",
    "agent": r"\btools?\b|(?<!support )(?<!service )\bagent\b|function call|\bactions?\b|工具|调用|智能体",
}
# "Assistant" opens prompts of every kind, and a context alone suggests retrieval but does not prove it.
_TASK_WEIGHTS = {"RAG": 1.1, "code": 1.3, "agent": 1.3, "translation": 3.0, "summarisation": 3.0}
# Prompts of every kind end by asking for a summary, so a sign counts for more in the opening sentence.
_PASSING_MENTION = {"translation": 0.3, "summarisation": 0.3}
_OPENING = re.compile(r"(you are [^.\n]*assistant[.\n])?.{20,}?([.!?]\s|[。\n]|$)|.*", re.DOTALL)
_KIND_SIGNS = {
    "constraint": r"\b(never|must|only|always|avoid|do not|don['’]t|at most|at least|no more than|under \d)"
    r"|不要|必须|禁止|不得",
    "tone": r"\b(tone|friendl|warm|polite|formal|casual|empath|kind(ly|ness)?\b(?! of)|apolog|courte|cheer)"
    r"|语气|礼貌|友好",
    "examples": r"\bexamples?\b|\be\.g\.|^(q|a|input|output):|例如|示例",
    "output format": r"json|yaml|xml|markdown|bullet|\btable\b|\bformat|heading|numbered|格式",
    "shorter": r"\bbrief|concis|\bshort(er|en)?\b|succinct|terse|\b(one|single) sentence|简洁|简短|簡潔",
    "longer": r"in detail|detailed|thorough|elaborat|step.by.step|in depth|comprehensive|(?<!no )longer"
    r"(?! than)|详细|詳し",
}
_WORD_LIMIT = re.compile(
    r"(?:at most|under|no more than|(?<!no )(?:fewer|less) than|max(?:imum)?(?: of)?|up to|within|exceed)"
    r" (\d[\d,]*) words|(\d[\d,]*) words or (?:fewer|less)|不超过 ?(\d+) ?个?字|(\d+) ?字以内",
    re.IGNORECASE,
)
_PER_PART = re.compile(r"\b(per|each|every) (?!answer|reply|response)|\b(title|heading|subject)|每", re.I)
_ASKS_JSON = re.compile(r"\b(as|in|return|output|only|valid|with) (an? )?json|[以用出回] ?json", re.I)
_NEGATED_JSON = re.compile(r"(\b(not|never|no|avoid|instead of)\b|n['’]t|不要)[^.,;，。]*json", re.I)


@dataclass(frozen=True, repr=False)
class PromptDiff(Presentable):
    """Step 1: two prompts and what can be read from them with no model. A side without a prompt is ""."""

    baseline: str
    candidate: str
    intent: str = ""
    has_context: bool = False
    settings: tuple[str, ...] = ()
    """Each way in which the two sides' models differ."""

    @cached_property
    def edits(self) -> list[Edit]:
        return split_edits(self.baseline, self.candidate)

    @property
    def lines(self) -> str:
        """A unified diff."""
        return line_diff(self.baseline, self.candidate)

    def blocks(self, *, full: bool) -> list[Block]:
        change = ", ".join(self.kinds) or ("wording" if self.edits else "none")
        model = "; ".join(self.settings)
        known = {"Task": self.task, "Change": change, "Model": model, "Intent": self.intent}
        facts = Facts([(name, text) for name, text in known.items() if text])
        if self.baseline != self.candidate:
            return [Diff(word_diff(self.baseline, self.candidate)), facts]
        same = "The prompts are the same." if self.baseline else "There is no prompt text to compare."
        return [Text(same, "quiet"), facts]

    @property
    def task(self) -> str:
        prompts = [_folded(read_form(text).wording) for text in (self.baseline, self.candidate)]
        text = f"{' '.join(prompts)} {_folded(self.intent)}"
        if self.has_context:
            text += " context"
        opening = " ".join(found[0] for prompt in prompts if (found := _OPENING.match(prompt)))

        def score(task: str) -> float:
            anywhere, early = ({m[0] for m in re.finditer(_TASK_SIGNS[task], t)} for t in (text, opening))
            signs = len(early) + len(anywhere - early) * _PASSING_MENTION.get(task, 1)
            return signs * _TASK_WEIGHTS.get(task, 1)

        best = max(_TASK_SIGNS, key=score)
        return best if score(best) else "other"

    @property
    def added(self) -> str:
        return _folded("\n".join(edit.added for edit in self.edits if not edit.moved))

    @property
    def removed(self) -> str:
        return _folded("\n".join(edit.removed for edit in self.edits if not edit.moved))

    @property
    def word_limit(self) -> int | None:
        """A limit on the words of a whole answer that the edit or the intent states."""
        return _word_limit(f"{self.added}\n{_folded(self.intent)}")

    @property
    def asks_for_json(self) -> bool:
        return bool(_ASKS_JSON.search(self.added)) and not _NEGATED_JSON.search(self.added)

    @cached_property
    def kinds(self) -> list[str]:
        """``shorter`` and ``longer`` are what is asked of the answers, or else what became of the prompt."""
        touched = f"{self.added}\n{self.removed}\n{self.intent}"
        kinds = [kind for kind in _KIND_SIGNS if kind not in ("shorter", "longer") and _shows(kind, touched)]
        if self.settings:
            kinds.append("model")
        if self.asks_for:
            return [*kinds, self.asks_for]
        old, new = (count_words(read_form(text).wording) for text in (self.baseline, self.candidate))
        growth = (new + 1) / (old + 1)
        if not 1 / 1.5 <= growth <= 1.5:
            kinds.append("longer" if growth > 1 else "shorter")
        return kinds

    @cached_property
    def asks_for(self) -> str | None:
        """Whether the edit asks for "shorter" or "longer" answers."""
        old_limit, limit = _word_limit(self.removed), self.word_limit
        if limit != old_limit:
            return "shorter" if limit and (not old_limit or limit < old_limit) else "longer"
        # A sentence that says "brief" both before and after its rewording asks for nothing new.
        gain = {k: _shows(k, self.added) - _shows(k, self.removed) for k in ("shorter", "longer")}
        for kind in gain:
            if gain[kind] > 0 or _shows(kind, self.intent):
                return kind
        # To stop asking for one is to ask for the other.
        if gain["shorter"] < 0:
            return "longer"
        return "shorter" if gain["longer"] < 0 else None


def _folded(text: str) -> str:
    """Without capitals, no-break spaces and full-width letters."""
    return unicodedata.normalize("NFKC", text).lower()


def _word_limit(text: str) -> int | None:
    for line in text.splitlines():
        if (found := _WORD_LIMIT.search(line)) and not _PER_PART.search(line):
            return int(next(filter(None, found.groups())).replace(",", ""))
    return None


def _shows(kind: str, text: str) -> bool:
    return bool(re.search(_KIND_SIGNS[kind], text, re.IGNORECASE | re.MULTILINE))
