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
from itertools import dropwhile

from promptlab.errors import PromptlabError

VERSION = "2"
PASS = 0.8
# Both apply to references that are a short phrase. `benchmarks/local_scorer.py --fit` reproduces them.
OVERLAP = 0.65  # The share of its key words that counts as stating it, unless the model objects.
PARAPHRASE = 0.95  # The entailment that it takes when no key word is shared.

_Pair = tuple[str, str]
_Probabilities = tuple[float, float, float]
_Results = Mapping[_Pair, _Probabilities]

_WINDOW = 300  # Characters. The model was trained on short premises and loses facts in long ones.
_PHRASE = 6  # Words. Up to here word order adds little, and a text needs the question to make sense.


def _vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ENGLISH = _vocabulary("""a an the of in on at to for from by with as and or but is are was were be been it
    its this that these those i you your we our us he she his her they their them my me do does did has have
    had will would can could should who what when where which how why there if so than then about s""")
_FOREIGN = _vocabulary("""el la los las de del que en un una uno es por con para se su sus al lo le les más
    como pero muy hay qué son y si tu mi te des du une est et dans pour pas vous nous je qui sur sont quel
    quelle au ce der die das und ist nicht ein eine mit von zu den sie ich wie wir auf il di che è non della
    sono o os da em um uma não são você het een van niet zijn och att är det og er ikke nie się jest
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
_TENS = "|".join(word for word, value in _NUMBERS.items() if int(value) >= 20)
_UNITS = "|".join(word for word, value in _NUMBERS.items() if int(value) < 10 and word != "second")
_COMPOUND = re.compile(rf"\b({_TENS})[- ]({_UNITS})\b")
_MONTH = re.compile(r"\b(Jan|Feb|March|April|May|June|July|Aug|Sept|Oct|Nov|Dec)")
_NEGATION = re.compile(
    r"\b(not|no(?!\.? ?\d)|never|neither|nor|cannot|false|untrue|wrong|myth)\b|n't\b", re.I
)
_POLARITY = re.compile(r"(yes|no)(?:[,.!;:]| [-–—]|$) *", re.I)
_HEDGE = re.compile(r"\b(either|whether|maybe|perhaps)\b", re.I)
_TURN = re.compile(r"(actually|in fact|in reality|the (real|correct) answer)\b|no,", re.I)
_REFUSAL = re.compile(
    r"\b(i|we)( am|'m| are|'re)?( \w+ly)? (do not|don't|cannot|can't|can not|could not|couldn't|won't|unable"
    r"|not able|will not)( be able)?( to)?( \w+ly)? (know|say|tell|answer|help|assist|confirm|verify|recall"
    r"|comment|determine|remember|(have|find|provide|give|share)\b.{0,30}\b(information|answer|details))"
    r"|\bi( am|'m) (not (sure|certain)|unsure)|\bi have no (idea|comment|information)|^as an ai\b[^,]*,?$"
    r"|^(unknown|n/a|no (idea|comment)|not sure)\W*$|\b(not enough|insufficient) information"
    r"|\bthe (provided )?(context|documents?) (does|do)( not|n't) (say|mention|specify|contain|provide)",
    re.I,
)
_RETRACTION = re.compile(
    r"^(actually|wait|sorry|oops)\W+(no|wait|i meant?)\b|^(no\W+wait|correction)\b|\bi was (wrong|mistaken)"
    r"|\b(scratch|ignore|disregard|forget) (that(?! \w)|what i\b)|\bjust kidding|\bi take (that|it) back"
    r"|^(\w+, |but )?(that|this)( is|'s| was)( not (true|right|correct)| (wrong|false|incorrect))"
    r"|^(\w+, )?my mistake|\bon second thought|\blet me correct",
    re.I,
)
_COURTESY = re.compile(
    r"(sure( thing)?|certainly|of course|absolutely|ok(ay)?|(that's a )?(great|good) (question|news)"
    r"|no (problem|worries)|don't worry|(best|kind) regards|you're welcome|(hi|hello|hey|dear)( \w+){,2})\W*$"
    r"|(thanks|thank you|have a \w+ day|(please |just )?(feel free|let (me|us) know|(do not|don't) hesitate)"
    r"|((i|we)('m|'re|'d| am| are| would)? )?(be |so |\w+ly |very )?(sorry|apologi[sz]e|happy to|glad"
    r"|here to help|appreciate|hope|(understand|know)(?=\W*$| (you|your|how)\b|.*(frustrat|disappoint))))\b"
    r"|if you (have|need) (any|more|further|other)|just (ask|reach out)|here('s| is| are) .*:$",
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
    evidence: Sequence[_Pair] = ()  # Any of them can support the claim. The first is the closest in words.
    denials: Sequence[_Pair] = ()  # Any of them can overrule that support.
    literal: bool = False  # The closest has the claim's words, so it counts unless the model objects.
    unshared: bool = False
    fault: str = ""

    def support(self, results: _Results) -> tuple[float, str]:
        if self.fault:
            return 0.0, self.fault
        support, objection = max(results[pair][0] for pair in self.evidence), results[self.evidence[0]][2]
        if self.literal:
            support = max(support, 1 - objection)
        if self.unshared and support < PARAPHRASE:
            support *= 0.5 / PARAPHRASE
        denial = max((results[pair][2] for pair in self.denials), default=0.0)
        return min(support, 1 - denial), "contradicts" if max(denial, objection) > 0.5 else "does not state"


def equivalence(question: str, references: Sequence[str], answer: str) -> Check:
    """Does the answer state everything that one of the references does?"""
    references = [text for text in references if _sentences(text) or text.strip() == answer.strip() != ""]
    if not references:
        raise PromptlabError("The local judge has no reference to compare with. Give the case one, in words.")
    # A list of accepted names often has a few in other languages.
    english = [text for text in references if _is_english(text)]
    _require_english(question=question, reference=(english or references)[0], answer=answer)
    if _plain(answer) in map(_plain, references):
        return _settled(1.0, "The answer is the same as a reference.")
    sentences = _standing(_sentences(answer))
    declined = any(map(_REFUSAL.search, sentences))
    if declined and not _claims(" ".join(sentences)):
        expected = any(_REFUSAL.search(text) and not _claims(text) for text in english)
        return _settled(float(expected), f"The answer declines{', as a reference does' if expected else ''}.")
    if not any(text.rstrip().endswith("?") for text in english):
        sentences = [text for text in sentences if not text.endswith("?")]
    if not all(map(_REFUSAL.search, english)):
        sentences = [part for text in sentences for part in _without_refusal(text)]
    if not sentences:
        return _settled(0.0, "The answer is empty, only asks a question or takes itself back.")
    asked = _asked(question)
    options = [
        [_compare(asked, claim, text, sentences) for claim in _claims(text) or _sentences(text)]
        for text in english
    ]
    if declined:
        return _check(options, "The answer declines, and {} the reference: {}", ceiling=0.0)
    return _check(options, "The answer {} the reference: {}")


def faithfulness(question: str, context: str, answer: str) -> Check:
    """Does the context support every claim of the answer? Courtesies, questions and refusals make none."""
    _require_english(question=question, context=context, answer=answer)
    if not _sentences(answer):
        return _settled(0.0, "The answer is empty.")
    claims, sentences = _claims(answer), _sentences(context)
    if not claims:
        return _settled(1.0, "The answer makes no claim.")
    if not sentences:
        return _settled(0.0, "The context is empty, so it supports no claim.")
    # The context rarely holds the halves of a compound sentence side by side.
    claims = [part for claim in claims for part in re.split(r"; |, (?:and|but) (?=\S+ \S+ \S)", claim)]
    grounded = [_ground(_asked(question), claim, sentences) for claim in claims]
    return _check([grounded], "The context {} this claim: {}", "The context supports every claim.")


def _settled(value: float, reason: str) -> Check:
    return Check([], lambda _: Score(value, reason))


def _check(
    options: list[list[_Claim]],
    failure: str,
    success: str = "The answer states what the reference does.",
    ceiling: float = PASS,
) -> Check:
    """An option is as good as its weakest claim, and the best option counts. Even odds map to `PASS`."""

    def decide(results: _Results) -> Score:
        weakest = [min((*claim.support(results), claim.text) for claim in option) for option in options]
        support, verb, text = max(weakest, key=lambda found: found[0])
        if support >= 0.5:
            return Score(PASS + (1 - PASS) * (2 * support - 1), success)
        return Score(ceiling * 2 * support, failure.format(verb, f'"{text}"'))

    pairs = [pair for option in options for claim in option for pair in [*claim.evidence, *claim.denials]]
    return Check(list(dict.fromkeys(pairs)), decide)


def _compare(asked: str, claim: str, reference: str, sentences: list[str]) -> _Claim:
    answer, phrase = " ".join(sentences), _is_phrase(claim)
    key = _keys(claim) - _keys(asked) or _keys(claim)
    missing = _numbers(claim) - _numbers(answer)
    spelled = {"hundred", "thousand", "dozen"} & (_keys(claim) ^ _keys(answer))  # Left to the model.
    if missing and not spelled and _numbers(answer) - _numbers(f"{reference} {asked}"):
        return _Claim(claim, fault="has another number than")
    names = _names(claim) & key
    renamed = phrase or _names(answer) - _keys(f"{reference} {asked}")
    if names and renamed and not _share(names | _keys(_initials(claim)), f"{answer} {_initials(answer)}"):
        return _Claim(claim, fault="lacks a name in")
    close = _closest(key, sentences, _keys(asked))
    share = _share(key, close[0])
    evidence = [(f"{asked} {text}", f"{asked} {claim}") for text in [*close, *_windows(sentences)]]
    rivals = _rivals(asked, claim, close[0], sentences)
    denials = [(f"{asked} {text}", f"{asked} {claim}") for text in rivals]
    if not phrase:
        # A sentence stands alone, and a question on both sides makes the model miss a changed subject.
        evidence += [(text, _unprefixed(claim)) for text in close]
        denials = [(f"{close[0]} {text}", _unprefixed(claim)) for text in rivals]
        if len(sentences) == 1 and _keys(answer) - _keys(f"{reference} {asked}"):
            denials.append((answer, _unprefixed(claim)))
    brief = phrase or (_is_phrase(answer) and (share >= 0.5 or not claim.endswith(".")))
    if brief and share and len(sentences) == 1 and (not missing or _MONTH.search(claim)):
        # A shorter form, such as the year of a date, follows from the reference.
        evidence.append(evidence[0][::-1])
    plain = not (missing or _HEDGE.search(close[0]) or _NEGATION.search(f"{close[0]} {claim}"))
    literal = plain and phrase and share >= OVERLAP
    return _Claim(claim, evidence, denials, literal, unshared=phrase and not share)


def _rivals(asked: str, claim: str, closest: str, sentences: list[str]) -> list[str]:
    """Sentences that may overrule the closest. The model takes any side remark for a contradiction."""
    topic, later = _keys(asked), sentences[sentences.index(closest) + 1 :]
    turns = [text for text in later if _TURN.match(text)]
    on_topic = [text for text in later if _share(topic, text) >= 0.5 and not _share(topic, closest)]
    negated = [text for text in sentences if _NEGATION.search(text) and _share(_keys(claim), text) > 0.6]
    return turns + on_topic + ([] if _NEGATION.search(claim) else negated)


def _ground(asked: str, claim: str, sentences: list[str]) -> _Claim:
    if _numbers(claim) - _numbers(" ".join([asked, *sentences])):
        return _Claim(claim, fault="lacks a number in")
    fragment = len(_words(claim)) <= _PHRASE and _keys(claim).isdisjoint(_keys(asked))
    key = _keys(claim) - {"ye", "no"} or _keys(asked)
    window = max(_windows(sentences), key=partial(_share, key))
    close = _closest(key, sentences, _keys(asked))
    evidence = [(text, _unprefixed(claim)) for text in [*close, window]]
    return _Claim(claim, evidence + ([(f"{asked} {close[0]}", f"{asked} {claim}")] if fragment else []))


def _closest(key: set[str], sentences: list[str], topic: set[str]) -> list[str]:
    """The sentence with most of the key words, the one that adds most to it, and both together."""
    first = max(sentences, key=lambda text: (_share(key, text), _share(topic, text)))
    others = [text for text in sentences if text != first]
    if not others:
        return [first]
    second = max(others, key=lambda text: (_share(key - _keys(first), text), _share(key | topic, text)))
    return [first, second, " ".join(sorted([first, second], key=sentences.index))]


def _asked(question: str) -> str:
    """The end of the question. Both sides get it, so that "Paris" reads as a statement."""
    asked = (_windows(_sentences(question), 200) or [""])[-1]
    return f"{asked}?" if asked[-1:].isalnum() else asked


def _sentences(text: str) -> list[str]:
    text = text.encode(errors="ignore").decode()  # A reply cut short can end in half of a surrogate pair.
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
    for index in reversed(range(len(sentences))):
        if (found := _RETRACTION.search(sentences[index])) and (index or found.start()):
            return _sentences(sentences[index][found.end() :].lstrip(" ,.:;!-")) + sentences[index + 1 :]
    return sentences


def _without_refusal(sentence: str) -> list[str]:
    if not _REFUSAL.search(sentence):
        return [sentence]
    return [part for part in re.split(r",? but |; ", sentence)[1:] if not _REFUSAL.search(part)]


def _claims(text: str) -> list[str]:
    """The sentences that state something, without their opening courtesies."""
    claims = []
    for sentence in _sentences(text):
        for part in [] if sentence.endswith("?") else _without_refusal(sentence):
            clauses = re.split(r"(?<=[,:;—]) ", part)
            if claim := " ".join(dropwhile(lambda c: _COURTESY.match(c) and not _numbers(c), clauses)):
                claims.append(claim)
    # A bare "Yes." only announces what follows it.
    return [claim for claim in claims if not _POLARITY.fullmatch(claim)] or claims


def _unprefixed(claim: str) -> str:
    """The claim without its "Yes," or "No,", which means nothing away from the question."""
    opening = _POLARITY.match(claim)
    return (claim[opening.end() :] if opening else "") or claim


def _is_phrase(text: str) -> bool:
    """A name or a value rather than a sentence."""
    return len(_words(text)) <= (2 if text.endswith((".", "!")) else _PHRASE)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".!")


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKD", text).casefold()
    text = re.sub(r"[\u0300-\u036f]|(?<=\d)(,(?=\d{3})|[.:]00\b|(st|nd|rd|th)\b)", "", text)
    text = _COMPOUND.sub(lambda found: str(int(_NUMBERS[found[1]]) + int(_NUMBERS[found[2]])), text)
    text = re.sub(r"(?<![\d.])(\d+\.\d)0\b(?!\.\d)", r"\1", text)
    words = re.findall(r"(?:(?<!\S)-)?\d+(?:\.\d+)*|[^\W\d_]+", text)
    return [_NUMBERS.get(word, word) for word in words]


def _keys(text: str) -> set[str]:
    return {word.removesuffix("s") for word in _words(text) if word not in _ENGLISH}


def _numbers(text: str) -> set[str]:
    return {word for word in _words(text) if word[-1].isdigit()}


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
    prose = re.sub(r"(?<!\S)\S*?[@/=_]\S*", "", text.strip())
    words = [word for word in re.findall(r"[^\W\d_]+", prose[:1].lower() + prose[1:]) if word.islower()]
    foreign = sum(word in _FOREIGN or not word.isascii() for word in words)
    if foreign <= sum(word in _ENGLISH for word in words if word not in {"a", "me", "he", "has"}):
        return not prose.startswith(("¿", "¡"))
    # A few foreign words may be a title or a dish, unless they ask a question.
    sentence = len(words) > 4 and (foreign > 1 or "," not in prose)
    return not (sentence or (foreign > 1 and prose.endswith("?")) or re.search(r"(?<!\S)[¿¡]", prose))


def _require_english(**texts: str) -> None:
    for name, text in texts.items():
        if not _is_english(text):
            raise NotEnglish(
                f'The {name} "{" ".join(text.split())[:40]}" does not look like English, the only language '
                "that the local judge reads. Use a multilingual model as the judge."
            )
