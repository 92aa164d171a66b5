"""Reading English text without a model: its sentences, claims, key words, numbers and names."""

import difflib
import re
import textwrap
import unicodedata
from itertools import dropwhile

_WINDOW = 300  # Characters. The model was trained on short premises and loses facts in long ones.
PHRASE = 6  # Words. Up to here word order adds little, and a text needs the question to make sense.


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
MONTH = re.compile(r"\b(Jan|Feb|March|April|May|June|July|Aug|Sept|Oct|Nov|Dec)")
NEGATION = re.compile(r"\b(not|no(?!\.? ?\d)|never|neither|nor|cannot|false|untrue|wrong|myth)\b|n't\b", re.I)
_POLARITY = re.compile(r"(yes|no)(?:[,.!;:]| [-–—]|$) *", re.I)
_YES_OR_NO = re.compile(
    r"(can|could|may|must|will|would|should|is|are|am|was|were|do|does|did) (\S+) (.+)\?", re.I
)
_PRONOUNS = _vocabulary("i you we he she it they there")
HEDGE = re.compile(r"\b(either|whether|maybe|perhaps)\b", re.I)
TURN = re.compile(r"(actually|in fact|in reality|the (real|correct) answer)\b|no,", re.I)
REFUSAL = re.compile(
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
    r"|if you (have|need) (any|more|further|other)|just (ask|reach out)|here('s| is| are) .*:$"
    r"|(our |the )?(policy|answer|reply):$",
    re.I,
)
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|vs)\.)(?<!Mrs\.)(?:(?<=[.!?])|(?<=[.!?][\"')]))"
    r" +(?=[A-Z\"'(]|(?<!No\. )(?<=[a-z]{2}[.!?] )\d|(?<=[a-z]{4}[.!?] ))|\n+"
)


def question_end(question: str) -> str:
    """The end of the question. Both sides get it, so that "Paris" reads as a statement."""
    asked = (windows(sentences_in(question), 200) or [""])[-1]
    return f"{asked}?" if asked[-1:].isalnum() else asked


def sentences_in(text: str) -> list[str]:
    text = text.encode(errors="ignore").decode()  # A reply cut short can end in half of a surrogate pair.
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("‘’“”\r\t", "''\"\"\n "))
    text = re.sub(r"(?m)^ *(?:[-*•>]|#+|\d{1,2}[.)]) +|\*\*|`|\[\^?\d+\^?\](?=[\s.\[]|$)", "", text)
    parts = [line for part in _SENTENCE_END.split(text) for line in textwrap.wrap(part.strip(), _WINDOW)]
    return [part for part in parts if words_in(part)]


def windows(sentences: list[str], size: int = _WINDOW) -> list[str]:
    """Runs of sentences that cover the text. They overlap, so that a pronoun keeps its subject."""
    runs: list[list[str]] = []
    for sentence in sentences:
        if not runs or sum(map(len, runs[-1])) + len(sentence) > size:
            runs.append([last for run in runs[-1:] for last in run[-1:] if len(last) < size / 2])
        runs[-1].append(sentence)
    return [" ".join(run) for run in runs]


def standing(sentences: list[str]) -> list[str]:
    """What is left after the answer's last retraction."""
    for index in reversed(range(len(sentences))):
        if (found := _RETRACTION.search(sentences[index])) and (index or found.start()):
            return sentences_in(sentences[index][found.end() :].lstrip(" ,.:;!-")) + sentences[index + 1 :]
    return sentences


def without_refusal(sentence: str) -> list[str]:
    if not REFUSAL.search(sentence):
        return [sentence]
    return [part for part in re.split(r",? but |; ", sentence)[1:] if not REFUSAL.search(part)]


def claims_in(text: str) -> list[str]:
    """The sentences that state something, without their opening courtesies."""
    claims = []
    for sentence in sentences_in(text):
        for part in [] if sentence.endswith("?") else without_refusal(sentence):
            clauses = re.split(r"(?<=[,:;—]) ", part)
            if claim := " ".join(dropwhile(lambda c: _COURTESY.match(c) and not numbers_in(c), clauses)):
                claims.append(claim)
    # A bare "Yes." only announces what follows it.
    return [claim for claim in claims if not _POLARITY.fullmatch(claim)] or claims


def added_claims(before: str, after: str, references: list[str]) -> list[str]:
    """Where ``after`` keeps every claim of ``before``, those that it adds and no reference has."""
    old = set(map(normalised, claims_in(before)))
    new = {normalised(claim): claim for claim in claims_in(after)}
    if not old or not old <= new.keys():
        return []
    known = old | {normalised(claim) for reference in references for claim in claims_in(reference)}
    return [claim for plain, claim in new.items() if plain not in known]


def unprefixed(claim: str) -> str:
    """The claim without its "Yes," or "No,", which means nothing away from the question."""
    opening = _POLARITY.match(claim)
    return (claim[opening.end() :] if opening else "") or claim


def as_statement(question: str) -> str | None:
    """What a yes would mean, as in "I can return it." for "Can I return it?". None for any other question."""
    found = _YES_OR_NO.fullmatch(question.strip())
    if not found or " or " in question:
        return None
    verb, subject, rest = found.groups()
    # Where a longer subject ends is hard to tell, and the model reads the sentence as well without the verb.
    if verb.lower() in ("do", "does", "did") or subject.lower() not in _PRONOUNS:
        return f"{subject} {rest}."
    return f"{subject} {verb.lower()} {rest}."


def polarity(text: str) -> bool | None:
    """Whether it opens with a yes or with a no, if with either."""
    opening = _POLARITY.match(text.strip())
    return opening[1].lower() == "yes" if opening else None


def is_phrase(text: str) -> bool:
    """A name or a value rather than a sentence."""
    return len(words_in(text)) <= (2 if text.endswith((".", "!")) else PHRASE)


def normalised(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".!")


def words_in(text: str) -> list[str]:
    text = unicodedata.normalize("NFKD", text).casefold()
    text = re.sub(r"[\u0300-\u036f]|(?<=\d)(,(?=\d{3})|[.:]00\b|(st|nd|rd|th)\b)", "", text)
    text = _COMPOUND.sub(lambda found: str(int(_NUMBERS[found[1]]) + int(_NUMBERS[found[2]])), text)
    text = re.sub(r"(?<![\d.])(\d+\.\d)0\b(?!\.\d)", r"\1", text)
    words = re.findall(r"(?:(?<!\S)-)?\d+(?:\.\d+)*|[^\W\d_]+", text)
    return [_NUMBERS.get(word, word) for word in words]


def keys_in(text: str) -> set[str]:
    return {word.removesuffix("s") for word in words_in(text) if word not in _ENGLISH}


def numbers_in(text: str) -> set[str]:
    return {word for word in words_in(text) if word[-1].isdigit()}


def names_in(text: str) -> set[str]:
    return keys_in(" ".join(re.findall(r"(?<= )[A-Z]\w+|^[A-Z]\w+(?= [A-Z]|$)", text))) - {"ye", "no"}


def initials_in(text: str) -> str:
    runs = re.findall(r"[A-Z]\w*(?:[ .]+(?:of )?[A-Z]\w*)+", text)
    return " ".join("".join(re.findall(r"\b[A-Z]", run)) for run in runs)


def share_of(key: set[str], text: str) -> float:
    """The share of the key words that the text has, allowing for endings and spelling."""
    words = keys_in(text)
    found = [w in words or (w.isalpha() and bool(difflib.get_close_matches(w, words, 1, 0.85))) for w in key]
    return sum(found) / len(found) if found else 0.0


def is_english(text: str) -> bool:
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
