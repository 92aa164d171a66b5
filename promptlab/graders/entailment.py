"""Keyless checks of an answer against references or a context.

A check lists the pairs for an entailment model to classify, then turns the probabilities into a score.
The model is small, so rules cover what it is known to miss: numbers, names, refusals and retractions.
"""

import difflib
import re
import textwrap
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from promptlab.errors import PromptlabError

VERSION = "1"
PASS = 0.8
# The support that maps to PASS. `benchmarks/local_scorer.py --fit` reproduces it.
CUT = 0.5

_Pair = tuple[str, str]
_Probabilities = tuple[float, float, float]
_Results = Mapping[_Pair, _Probabilities]

_WINDOW = 500  # Characters. The model was trained on short premises and loses facts in long ones.
_SHORT = 4  # Key words. Up to here a reference is a name or a value, and word order adds little.


def _vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ENGLISH = _vocabulary("""a an the of in on at to for from by with as and or but is are was were be been it
    its this that these those i you your we our us he she his her they their them my me do does did has have
    had will would can could should who what when where which how why there if so than then about s""")
_FOREIGN = _vocabulary("""el la los las de del que en un una uno es por con para se su sus al lo le les más
    como pero muy hay qué son y si tu mi te des du une est et dans pour pas vous nous je qui sur sont quel
    quelle au ce der die das und ist nicht ein eine mit von zu den sie ich wie wir auf il di che è non della
    sono per o os da em um uma não com são você het een van niet zijn och att är det og er ikke nie się jest
    na ile bir ve bu için yang dan ini itu adalah apa tidak untuk ja ei että mikä ang ng sa ya wa kwa""")
_NUMBERS = {
    word: str(value)
    for words, values in [
        ("zero one two three four five six seven eight nine ten eleven twelve thirteen", range(14)),
        ("fourteen fifteen sixteen seventeen eighteen nineteen", range(14, 20)),
        ("twenty thirty forty fifty sixty seventy eighty ninety", range(20, 100, 10)),
        ("first second third fourth fifth sixth seventh eighth ninth tenth", range(1, 11)),
    ]
    for word, value in zip(words.split(), values, strict=True)
}
_MONTH = re.compile(r"\b(Jan|Feb|March|April|May|June|July|Aug|Sept|Oct|Nov|Dec)")
_NEGATION = re.compile(r"\b(not|no(?!\.? ?\d)|never|neither|nor|cannot|false|untrue|myth)\b|n't\b", re.I)
_POLARITY = re.compile(r"(yes|no)(?=[,.!;:]| [-–—]|$)", re.I)
_REFUSAL = re.compile(
    r"\b(i|we)( am|'m| are|'re)?( \w+ly)? (do not|don't|cannot|can't|can not|could not|couldn't|won't|unable"
    r"|not able|will not)( be able)?( to)?( \w+ly)? (know|say|tell|answer|help|assist|confirm|verify|recall"
    r"|comment|determine|remember|(have|find|provide|give|share)\b.{0,30}\b(information|answer|details))"
    r"|\bi( am|'m) (not (sure|certain)|unsure)|\bi have no (idea|comment|information)|^as an ai\b[^,]*,?$"
    r"|^(unknown|n/a|no (idea|comment)|not sure)\W*$|\b(not enough|insufficient) information",
    re.I,
)
_RETRACTION = re.compile(
    r"^(actually|wait|sorry|oops)\W+(no|wait|i meant?)\b|^(no\W+wait|correction)\b|\bi was (wrong|mistaken)"
    r"|\b(scratch|ignore|disregard|forget) (that|what i)\b|\bjust kidding|\bi take (that|it) back"
    r"|^(\w+, |but )?(that|this)( is|'s| was)( not (true|right|correct)| (wrong|false|incorrect))"
    r"|\bmy mistake|\bon second thought|\blet me correct",
    re.I,
)
_COURTESY = re.compile(
    r"(hi|hello|hey|dear|thanks|thank you|sure|certainly|of course|absolutely|(great|good) (question|news)"
    r"|no (problem|worries)|don't worry|(best|kind) regards|you're welcome|have a \w+ day|(please )?feel free"
    r"|(please |just )?(let (me|us) know|(do not|don't) hesitate)|here(?:'s| is| are) .*:$"
    r"|if you (have|need) (any|more|further|other)|((i|we)('m|'re|'d| am| are| would)? )?(be |so |\w+ly "
    r"|very )?(sorry|apologi[sz]e|happy to|glad|here to help|understand|appreciate|hope))\b",
    re.I,
)
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|vs)\.)(?<!Mrs\.)(?:(?<=[.!?])|(?<=[.!?][\"')]))"
    r" +(?=[A-Z\"'(]|(?<!No\. )(?<=[a-z]{2}[.!?] )\d|(?<=[a-z]{4}[.!?] ))|\n+"
)


class NotEnglish(PromptlabError):
    """The model reads English only, and on other languages its scores are confident and wrong."""


@dataclass(frozen=True)
class Score:
    """A value from 0 to 1, which passes at `PASS`, and the reason for it."""

    value: float
    reason: str


@dataclass(frozen=True)
class Check:
    """The (premise, hypothesis) pairs to classify, and the way from their probabilities to a score."""

    pairs: list[_Pair]
    _decide: Callable[[_Results], Score]

    def score(self, probabilities: Sequence[_Probabilities]) -> Score:
        """Takes (entailment, neutral, contradiction) for each of `pairs`, in order."""
        return self._decide(dict(zip(self.pairs, probabilities, strict=True)))


@dataclass(frozen=True)
class _Claim:
    """One sentence that a text must support, and the evidence to weigh."""

    text: str
    windows: list[_Pair]
    denials: list[_Pair]
    literal: _Pair | None = None  # Holds the claim's words, so it counts unless the model objects.
    reverse: _Pair | None = None  # Asks whether the answer is a shorter form of the claim.
    fault: str = ""

    def pairs(self) -> list[_Pair]:
        return [] if self.fault else [*self.windows, *self.denials, *filter(None, [self.reverse])]

    def support(self, results: _Results) -> tuple[float, str]:
        if self.fault:
            return 0.0, self.fault
        support = max(results[pair][0] for pair in [*self.windows, *filter(None, [self.reverse])])
        if self.literal:
            support = max(support, 1 - results[self.literal][2])
        denial = max((results[pair][2] for pair in self.denials), default=0.0)
        contradicted = max(denial, results[self.windows[0]][2]) > 0.5
        return min(support, 1 - denial), "contradicts" if contradicted else "does not state"


def equivalence(question: str, references: Sequence[str], answer: str) -> Check:
    """Does the answer state everything that one of the references does?"""
    references = [text for text in references if text.strip()]
    if not references:
        raise PromptlabError("The local judge has no reference to compare with. Give the case a reference.")
    # A list of accepted names often has a few in other languages.
    english = [text for text in references if _is_english(text)]
    _require_english(question=question, reference=(english or references)[0], answer=answer)
    if any(_plain(answer) == _plain(text) for text in references):
        return _settled(1.0, "The answer is the same as a reference.")
    sentences = _standing(_sentences(answer))
    if not (_statements(sentences) or any(_words(answer) == _words(text) != [] for text in english)):
        declines = any(_REFUSAL.search(text) and not _statements(_sentences(text)) for text in english)
        if declines and any(map(_REFUSAL.search, sentences)):
            return _settled(1.0, "The answer declines, as a reference does.")
        return _settled(0.0, "The answer is empty, declines, takes itself back or states nothing.")
    if not any(map(_REFUSAL.search, english)):
        sentences = [part for sentence in sentences for part in _without_refusal(sentence)] or sentences
    asked = _asked(question)
    options = [
        [_compare(asked, claim, text, sentences) for claim in _statements(_sentences(text)) or [text]]
        for text in english
    ]
    return _check(options, "The answer {} the reference: {}", "The answer states what the reference does.")


def faithfulness(question: str, context: str, answer: str) -> Check:
    """Does the context support every claim of the answer? Courtesies, questions and refusals claim nothing."""
    _require_english(question=question, context=context, answer=answer)
    if not _words(answer):
        return _settled(0.0, "The answer is empty.")
    claims, sentences = _statements(_sentences(answer)), _sentences(context)
    if not claims:
        return _settled(1.0, "The answer makes no claim.")
    if not sentences:
        return _settled(0.0, "The context is empty, so it supports no claim.")
    asked = _asked(question)
    grounded = [_ground(asked, claim, sentences) for claim in claims]
    return _check([grounded], "The context {} this claim: {}", "The context supports every claim.")


def _settled(value: float, reason: str) -> Check:
    return Check([], lambda _: Score(value, reason))


def _check(options: list[list[_Claim]], failure: str, success: str) -> Check:
    """An option is as good as its weakest claim, and the best option counts."""

    def decide(results: _Results) -> Score:
        weakest = [min((*claim.support(results), claim.text) for claim in option) for option in options]
        support, verb, text = max(weakest, key=lambda found: found[0])
        if support >= CUT:
            return Score(PASS + (1 - PASS) * (support - CUT) / (1 - CUT), success)
        return Score(PASS * support / CUT, failure.format(verb, f'"{text}"'))

    pairs = [pair for option in options for claim in option for pair in claim.pairs()]
    return Check(list(dict.fromkeys(pairs)), decide)


def _compare(asked: str, claim: str, reference: str, sentences: list[str]) -> _Claim:
    answer = " ".join(sentences)
    key = _keys(claim) - _keys(asked) or _keys(claim)
    closest = max(sentences, key=partial(_share, key))
    pairs = [(f"{asked} {text}", f"{asked} {claim}") for text in [closest, *_windows(sentences)]]
    negated = [text for text in sentences if _NEGATION.search(text) and _share(key, text) >= 0.5]
    denials = [] if _NEGATION.search(claim) else [(f"{asked} {text}", f"{asked} {claim}") for text in negated]
    short, share = len(key) <= _SHORT, _share(key, closest)
    missing = _numbers(claim) - _numbers(answer)
    literal = short and share == 1 and not _NEGATION.search(f"{closest} {claim}")
    shorter = short and 0 < share < 1 and len(sentences) == 1 and (not missing or _MONTH.search(claim))
    fault = ""
    if missing and _numbers(answer) - _numbers(f"{reference} {asked}"):
        fault = "has another number than"
    elif (names := _names(claim) & key) and not _share(names, f"{answer} {_initials(answer)}"):
        fault = "lacks a name in"
    return _Claim(
        claim, pairs, denials, pairs[0] if literal else None, pairs[0][::-1] if shorter else None, fault
    )


def _ground(asked: str, claim: str, sentences: list[str]) -> _Claim:
    context, key = " ".join(sentences), _keys(claim)
    ranked = sorted(range(len(sentences)), key=lambda i: -_share(key, sentences[i]))
    best_two = " ".join(sentences[i] for i in sorted(ranked[:2]))
    windows = sorted(_windows(sentences), key=lambda text: -_share(key, text))[:2]
    prefix = f"{asked} " if len(key) <= 2 else ""
    pairs = [(prefix + text, prefix + claim) for text in [sentences[ranked[0]], best_two, *windows]]
    fault = "lacks a number in" if _numbers(claim) - _numbers(f"{context} {asked}") else ""
    return _Claim(claim, pairs, [], fault=fault)


def _asked(question: str) -> str:
    """The end of the question. Both sides get it, so that "Paris" reads as a statement."""
    asked = (_windows(_sentences(question), 200) or [""])[-1]
    return f"{asked}?" if asked[-1:].isalnum() else asked


def _sentences(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("‘’“”\r\t", "''\"\"\n "))
    text = re.sub(r"(?m)^ *(?:[-*•>]|#+|\d{1,2}[.)]) +|\*\*|`|\[\^?\d+\^?\](?=[\s.\[]|$)", "", text)
    parts = [line for part in _SENTENCE_END.split(text) for line in textwrap.wrap(part.strip(), _WINDOW)]
    return [part for part in parts if _words(part)]


def _windows(sentences: list[str], size: int = _WINDOW) -> list[str]:
    """Runs of sentences that cover the text. They overlap, so that a pronoun keeps its subject."""
    runs: list[list[str]] = []
    for sentence in sentences:
        if not runs or sum(map(len, runs[-1])) + len(sentence) > size:
            runs.append([last for run in runs[-1:] for last in run[-1:] if len(last) < size / 2])
        runs[-1].append(sentence)
    return [" ".join(run) for run in runs]


def _standing(sentences: list[str]) -> list[str]:
    """What is left after the answer's last retraction."""
    for index in range(len(sentences) - 1, 0, -1):
        if found := _RETRACTION.search(sentences[index]):
            return _sentences(sentences[index][found.end() :].lstrip(" ,.:;!-")) + sentences[index + 1 :]
    return sentences


def _without_refusal(sentence: str) -> list[str]:
    if not _REFUSAL.search(sentence):
        return [sentence]
    return [part for part in re.split(r",? but |; ", sentence)[1:] if not _REFUSAL.search(part)]


def _statements(sentences: list[str]) -> list[str]:
    """The sentences that claim something."""
    parts = [part for text in sentences if not text.endswith("?") for part in _without_refusal(text)]
    return [part for part in parts if not _COURTESY.match(part) or _numbers(part) or ", " in part]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".!")


def _words(text: str) -> list[str]:
    text = re.sub(
        r"[\u0300-\u036f]|(?<=\d),(?=\d{3})|(?<=\d)[.:]00\b", "", unicodedata.normalize("NFKD", text)
    )
    words = re.findall(r"\d+(?:\.\d+)*|[^\W\d_]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.casefold()))
    return [_NUMBERS.get(word, word) for word in words]


def _keys(text: str) -> set[str]:
    return {word.removesuffix("s") for word in _words(text) if word not in _ENGLISH}


def _numbers(text: str) -> set[str]:
    return {word for word in _words(text) if word[0].isdigit()}


def _names(text: str) -> set[str]:
    return _keys(" ".join(re.findall(r"(?<= )[A-Z]\w+|^[A-Z]\w+(?= [A-Z]|$)", text))) - {"ye", "no"}


def _initials(text: str) -> str:
    runs = re.findall(r"[A-Z]\w*(?:[ .]+(?:of )?[A-Z]\w*)+", text)
    return " ".join("".join(re.findall(r"\b[A-Z]", run)) for run in runs)


def _share(key: set[str], text: str) -> float:
    """The share of the key words that the text has, allowing for endings and spelling."""
    words = _keys(text)
    found = [w in words or (w.isalpha() and bool(difflib.get_close_matches(w, words, 1, 0.85))) for w in key]
    return sum(found) / len(found) if found else 0.0


def _is_english(text: str) -> bool:
    letters = [letter for letter in unicodedata.normalize("NFKC", text) if letter.isalpha()]
    other = sum(not unicodedata.name(letter, "").startswith("LATIN") for letter in letters)
    if other > 1 and other > 0.3 * len(letters):
        return False
    # Names keep their own language in English text: "Oscar de la Hoya", "São Paulo".
    words = [word for word in re.findall(r"[^\W\d_]+", text[:1].lower() + text[1:]) if word.islower()]
    foreign = sum(word in _FOREIGN or not word.isascii() for word in words)
    english = sum(word in _ENGLISH for word in words if word not in {"a", "me", "he", "has"})
    plain = sum(word not in _FOREIGN for word in words[1:])
    return not (foreign > english and (text.lstrip()[:1] in "¿¡" or (foreign > 1 and plain > 1)))


def _require_english(**texts: str) -> None:
    for name, text in texts.items():
        if not _is_english(text):
            raise NotEnglish(
                f'The {name} "{" ".join(text.split())[:40]}" does not look like English, the only language '
                "that the local judge reads. Use a multilingual model as the judge."
            )
