"""Text, numbers and JSON, read as a person would read them."""

import ast
import json
import re
import string
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from promptlab.suggest import diff

_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ", "'")
    | dict.fromkeys("“”„‟«»", '"')
    | dict.fromkeys("\u2010\u2011\u2212", "-")
    | dict.fromkeys(["\xa0", "\u202f", "\u205f", "\u3000", *map(chr, range(0x2000, 0x200B))], " ")
    | dict.fromkeys("\r\xad\u200b\u2060\ufeff", "")
    | {chr(ord(narrow) + 0xFEE0): narrow for narrow in string.ascii_letters + string.digits}
    | {"…": "..."}
)
# Thai, Lao, Tibetan, Burmese and Khmer. Only a dictionary could find their words, so we go by length.
_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]+")
_LETTERS_IN_A_WORD = 3.5
_NUMBER = re.compile(
    r"""(?P<minus>(?<![a-z\d)%-])[-–]\\?[$€£¥₹]?)?
    (?<![a-z\d])(?<!\d\.)
    (?: (?P<point>(?!0)\d{1,3}(?:(?:,\d\d){0,9}(?:,\d{3}){1,9}|(?:[ ']\d{3}){1,9}(?!,\d))(?:\.\d+)?)
      | (?P<comma>\d{1,3}(?:(?:[. ]\d{3}){1,9},\d+|(?:\.\d{3}){2,9})|(?<!\d,)(?<!\[)\d+,\d+(?!,\d))
      | (?P<bare>(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3})?)
    )(?!\.?\d)
    (?:/(?P<under>[1-9]\d*)(?![/\d]))?
    (?:[ ](?P<scale>(?a:thousand|million|billion))\b)?""",
    re.VERBOSE | re.IGNORECASE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_SCALES = {"": 1, "thousand": 10**3, "million": 10**6, "billion": 10**9}
# As a spreadsheet or a JSON number comes to us. "007" and "1.10" are texts, which must match as written.
_STORED_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.(0|\d*[1-9]))?")
_WRAPPED = re.compile(r"""(["'`]|\*\*)(.+)\1|「(.+)」""")


def plain_text(text: str) -> str:
    """With one form of each accent, quote and space."""
    return unicodedata.normalize("NFC", text).translate(_PLAIN)


def count_words(text: str) -> int:
    lengths = [sum(map(str.isalnum, run)) for run in _UNSPACED.findall(text)]
    estimated = sum(max(1, round(length / _LETTERS_IN_A_WORD)) for length in lengths if length)
    return estimated + diff.count_words(_UNSPACED.sub(" ", text))


def label_key(text: str) -> str:
    """A label without its letter case, spacing, quotes and final full stop."""
    key = " ".join(plain_text(text).casefold().split()).rstrip(".。 ")
    if wrapped := _WRAPPED.fullmatch(key):
        key = (wrapped[2] or wrapped[3]).strip(" \"'`").rstrip(".。 ")
    return key.removesuffix(".0") if _STORED_NUMBER.fullmatch(key) else key


def numbers_in(text: str) -> list[Decimal]:
    """Each number, as people write it: "$1,250.00", "1.250,00", "-3", "3/4" or "2 million"."""
    found = []
    text = _LATEX_FRACTION.sub(r"\1/\2", plain_text(text)).replace("{,}", ",")
    for match in _NUMBER.finditer(text):
        digits = match["bare"] or re.sub("[, ']", "", match["point"] or "")
        if match["comma"]:
            digits = re.sub("[. ]", "", match["comma"]).replace(",", ".")
        value = Decimal(digits) * _SCALES[(match["scale"] or "").casefold()] / Decimal(match["under"] or 1)
        found.append(-value if match["minus"] else value)
    return found


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(plain_text(text).strip(" $€£¥₹%")))


def has_phrase(answer: str, phrase: str) -> bool:
    """In any letter case, and never as a part of a longer number."""
    if not any(map(str.isalnum, phrase)):
        return phrase in answer  # A rule about a curly quote means that very character.
    answer, phrase = plain_text(answer).casefold(), plain_text(phrase).casefold()
    if _STORED_NUMBER.fullmatch(phrase) and Decimal(phrase) in numbers_in(answer):
        return True
    before = r"(?<!\d)(?<!\d[.,])(?<!\s[-.])(?<!^[-.])" if phrase[:1].isdecimal() else ""
    after = r"(?:\.0+)?(?![.,]?\d)" if phrase[-1:].isdecimal() else ""
    if before or after:
        return bool(re.search(before + re.escape(phrase) + after, answer))
    return phrase in answer


def as_json(text: str) -> Any:
    """The value that a text spells out, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def as_data(text: str) -> Any:
    """The list or object in a cell, or None. DataFrame.to_csv writes one the way Python prints it."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return data if (data := as_json(text)) is not None else ast.literal_eval(text.strip())
    return None


def same_text(answer: str, expected: str) -> bool:
    """Letter case counts. JSON and numbers are compared by their values."""
    answer, expected = answer.strip(), expected.strip()
    if same_value(answer, expected):
        return True
    wanted = as_json(expected) if _STORED_NUMBER.fullmatch(expected) else as_data(expected)
    return wanted is not None and same_value(as_json(answer), wanted)


def same_value(given: Any, wanted: Any, tolerance: float = 0) -> bool:
    if isinstance(given, str) and isinstance(wanted, str):
        return given == wanted or plain_text(given).strip() == plain_text(wanted).strip()
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(
            same_value(given[k], wanted[k], tolerance) for k in given
        )
    if isinstance(given, list) and isinstance(wanted, list):
        pairs = zip(given, wanted, strict=False)
        return len(given) == len(wanted) and all(same_value(*pair, tolerance) for pair in pairs)
    if {type(given), type(wanted)} <= {int, float, Decimal}:
        if given == wanted:
            return True
        # In binary, 1.01 is more than 0.01 from 1.
        gap = abs(Decimal(str(given)) - Decimal(str(wanted)))
        return gap.is_finite() and gap <= Decimal(str(tolerance))
    return type(given) is type(wanted) and given == wanted
