"""Keyless checks of an answer against references or a context.

A check lists the pairs for an entailment model to classify, then turns the probabilities into a score.
The model is small, so rules cover what it is known to miss: numbers, names, refusals and retractions.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from promptlab.errors import PromptlabError
from promptlab.local.prose import (
    HEDGE,
    MONTH,
    NEGATION,
    PHRASE,
    REFUSAL,
    TURN,
    as_statement,
    claims_in,
    initials_in,
    is_english,
    is_phrase,
    keys_in,
    names_in,
    normalised,
    numbers_in,
    polarity,
    question_end,
    sentences_in,
    share_of,
    standing,
    unprefixed,
    windows,
    without_refusal,
    words_in,
)
from promptlab.redaction import redact

VERSION = "2"
PASS = 0.8
# Both apply to references that are a short phrase. `benchmarks/local_scorer.py --fit` reproduces them.
OVERLAP = 0.65  # The share of its key words that counts as stating it, unless the model objects.
PARAPHRASE = 0.95  # The entailment that it takes when no key word is shared.
_CLEARLY = 0.75

_Pair = tuple[str, str]
_Probabilities = tuple[float, float, float]
_Results = Mapping[_Pair, _Probabilities]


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
    decide: Callable[[_Results], Score]

    def score(self, probabilities: Sequence[_Probabilities]) -> Score:
        """Takes (entailment, neutral, contradiction) for each of `pairs`, in order."""
        return self.decide(dict(zip(self.pairs, probabilities, strict=True)))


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
    references = [text for text in references if sentences_in(text) or text.strip() == answer.strip() != ""]
    if not references:
        raise PromptlabError("The local judge has no reference to compare with. Give the case one, in words.")
    # A list of accepted names often has a few in other languages.
    english = [text for text in references if is_english(text)]
    _require_english(question=question, reference=(english or references)[0], answer=answer)
    if normalised(answer) in map(normalised, references):
        return _settled(1.0, "The answer is the same as a reference.")
    sentences = standing(sentences_in(answer))
    declined = any(map(REFUSAL.search, sentences))
    if declined and not claims_in(" ".join(sentences)):
        expected = any(REFUSAL.search(text) and not claims_in(text) for text in english)
        return _settled(float(expected), f"The answer declines{', as a reference does' if expected else ''}.")
    if not any(text.rstrip().endswith("?") for text in english):
        sentences = [text for text in sentences if not text.endswith("?")]
    if not all(map(REFUSAL.search, english)):
        sentences = [part for text in sentences for part in without_refusal(text)]
    if not sentences:
        return _settled(0.0, "The answer is empty, only asks a question or takes itself back.")
    asked = question_end(question)
    options = [
        [_compare(asked, claim, text, sentences) for claim in claims_in(text) or sentences_in(text)]
        for text in english
    ]
    if declined:
        return _check(options, "The answer declines, and {} the reference: {}", ceiling=0.0)
    return _with_polarity(_check(options, "The answer {} the reference: {}"), question, english, sentences[0])


def faithfulness(question: str, context: str, answer: str) -> Check:
    """Does the context support every claim of the answer? Courtesies, questions and refusals make none."""
    _require_english(question=question, context=context, answer=answer)
    if not sentences_in(answer):
        return _settled(0.0, "The answer is empty.")
    claims, sentences = claims_in(answer), sentences_in(context)
    if not claims:
        return _settled(1.0, "The answer makes no claim.")
    if not sentences:
        return _settled(0.0, "The context is empty, so it supports no claim.")
    # The context rarely holds the halves of a compound sentence side by side.
    claims = [part for claim in claims for part in re.split(r"; |, (?:and|but) (?=\S+ \S+ \S)", claim)]
    grounded = [_ground(question_end(question), claim, sentences) for claim in claims]
    check = _check([grounded], "The context {} this claim: {}", "The context supports every claim.")
    closest = _closest(keys_in(question), sentences, set())[-1]
    return _with_polarity(check, question, [closest], sentences_in(answer)[0])


def _with_polarity(check: Check, question: str, sources: Sequence[str], opening: str) -> Check:
    """A yes where every source says no is wrong, even if it goes on to quote them. So is the reverse."""
    statement, said = as_statement((sentences_in(question) or [""])[-1]), polarity(opening)
    if statement is None or said is None:
        return check

    def opposes(source: str, results: _Results) -> bool:
        if polarity(source) is not None:
            return polarity(source) != said
        entailed, _, contradicted = results[source, statement]
        return (contradicted if said else entailed) > _CLEARLY

    def decide(results: _Results) -> Score:
        if all(opposes(source, results) for source in sources):
            return Score(0.0, f'The answer says {"yes" if said else "no"}, against this: "{sources[0]}"')
        return check.decide(results)

    return Check(list(dict.fromkeys([*check.pairs, *((source, statement) for source in sources)])), decide)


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
    answer, phrase = " ".join(sentences), is_phrase(claim)
    key = keys_in(claim) - keys_in(asked) or keys_in(claim)
    missing = numbers_in(claim) - numbers_in(answer)
    spelled = {"hundred", "thousand", "dozen"} & (keys_in(claim) ^ keys_in(answer))  # Left to the model.
    if missing and not spelled and numbers_in(answer) - numbers_in(f"{reference} {asked}"):
        return _Claim(claim, fault="has another number than")
    names = names_in(claim) & key
    renamed = phrase or names_in(answer) - keys_in(f"{reference} {asked}")
    if (
        names
        and renamed
        and not share_of(names | keys_in(initials_in(claim)), f"{answer} {initials_in(answer)}")
    ):
        return _Claim(claim, fault="lacks a name in")
    close = _closest(key, sentences, keys_in(asked))
    share = share_of(key, close[0])
    evidence = [(f"{asked} {text}", f"{asked} {claim}") for text in [*close, *windows(sentences)]]
    rivals = _rivals(asked, claim, close[0], sentences)
    denials = [(f"{asked} {text}", f"{asked} {claim}") for text in rivals]
    if not phrase:
        # A sentence stands alone, and a question on both sides makes the model miss a changed subject.
        evidence += [(text, unprefixed(claim)) for text in close]
        denials = [(f"{close[0]} {text}", unprefixed(claim)) for text in rivals]
        if len(sentences) == 1 and keys_in(answer) - keys_in(f"{reference} {asked}"):
            denials.append((answer, unprefixed(claim)))
    brief = phrase or (is_phrase(answer) and (share >= 0.5 or not claim.endswith(".")))
    if brief and share and len(sentences) == 1 and (not missing or MONTH.search(claim)):
        # A shorter form, such as the year of a date, follows from the reference.
        evidence.append(evidence[0][::-1])
    plain = not (missing or HEDGE.search(close[0]) or NEGATION.search(f"{close[0]} {claim}"))
    literal = plain and phrase and share >= OVERLAP
    return _Claim(claim, evidence, denials, literal, unshared=phrase and not share)


def _rivals(asked: str, claim: str, closest: str, sentences: list[str]) -> list[str]:
    """Sentences that may overrule the closest. The model takes any side remark for a contradiction."""
    topic, later = keys_in(asked), sentences[sentences.index(closest) + 1 :]
    turns = [text for text in later if TURN.match(text)]
    on_topic = [text for text in later if share_of(topic, text) >= 0.5 and not share_of(topic, closest)]
    negated = [text for text in sentences if NEGATION.search(text) and share_of(keys_in(claim), text) > 0.6]
    return turns + on_topic + ([] if NEGATION.search(claim) else negated)


def _ground(asked: str, claim: str, sentences: list[str]) -> _Claim:
    if numbers_in(claim) - numbers_in(" ".join([asked, *sentences])):
        return _Claim(claim, fault="lacks a number in")
    fragment = len(words_in(claim)) <= PHRASE and keys_in(claim).isdisjoint(keys_in(asked))
    key = keys_in(claim) - {"ye", "no"} or keys_in(asked)
    window = max(windows(sentences), key=partial(share_of, key))
    close = _closest(key, sentences, keys_in(asked))
    evidence = [(text, unprefixed(claim)) for text in [*close, window]]
    return _Claim(claim, evidence + ([(f"{asked} {close[0]}", f"{asked} {claim}")] if fragment else []))


def _closest(key: set[str], sentences: list[str], topic: set[str]) -> list[str]:
    """The sentence with most of the key words, the one that adds most to it, and both together."""
    first = max(sentences, key=lambda text: (share_of(key, text), share_of(topic, text)))
    others = [text for text in sentences if text != first]
    if not others:
        return [first]
    second = max(others, key=lambda text: (share_of(key - keys_in(first), text), share_of(key | topic, text)))
    return [first, second, " ".join(sorted([first, second], key=sentences.index))]


def _require_english(**texts: str) -> None:
    for name, text in texts.items():
        if not is_english(text):
            start = " ".join(redact(text).split())[:40]
            raise NotEnglish(
                f'The {name} "{start}" does not look like English, the only language '
                "that the local judge reads. Use a multilingual model as the judge."
            )
