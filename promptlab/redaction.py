"""Keeps keys out of everything that is stored, shown or sent to a judge. Only grading sees the real text."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import string
from collections.abc import Callable
from typing import Any

MASK = "[redacted]"

_SECRET_NAME = re.compile(
    r"(TOKEN|PASSWORD|PASSWD|CREDENTIALS?)(_ID|_\d+)?$|SECRET|(API|ACCESS|MASTER)_?KEY", re.IGNORECASE
)
_ANY_KEY_NAME = re.compile(r"KEY(_ID|_\d+)?$", re.IGNORECASE)
_WHERE_IT_IS_KEPT = re.compile(r"_(NAME|NAMESPACE|PATH|FILE|DIR|ARN)$", re.IGNORECASE)
_KEY_PREFIX = re.compile(r"(sk|gsk|xai|pplx|hf|r8|nvapi|gh[pos]|xox[bp])[-_]((proj|ant|live)[-_])?|AIza|AKIA")
_KEY_SHAPE = re.compile(
    r"\b(?:sk|gsk|xai|pplx|hf|r8|nvapi)[-_][\w*.-]{8,}|\b(?:AIza|AKIA)[\w-]{12,}"
    r"|(?:(?<=bearer )|(?<=key=)|(?<=key: )|(?<=provided: ))[\w*.~+/=-]{12,}",
    re.IGNORECASE,
)
_MARKER = re.compile(r"\[redacted:([^:\]]*):([0-9a-f]{6}|)\]")
_MARKER_OPENING = "[redacted:"
_named_by_users: set[str] = set()


def treat_as_secret(variable: str) -> None:
    """Hide this environment variable's value, whatever its name."""
    _named_by_users.add(variable)


def _secrets() -> dict[str, str]:
    """Each spelling of each secret in the environment, longest first, and its variable."""
    # This runs for every call, and decoding the environment takes fifty times as long as comparing it.
    undecoded = getattr(os.environ, "_data", os.environ)
    return _find_secrets(tuple(undecoded.items()), frozenset(_named_by_users))


@functools.lru_cache(maxsize=1)
def _find_secrets(*state: object) -> dict[str, str]:
    found = {
        spelling: name
        for name, value in sorted(os.environ.copy().items())
        if _is_secret(name, value.strip())
        for spelling in _spellings(value.strip())
    }
    return {spelling: found[spelling] for spelling in sorted(found, key=len, reverse=True)}


def _spellings(secret: str) -> set[str]:
    """An answer may be JSON and an error may hold a repr, and either is stored inside JSON."""
    plain = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}
    return plain | {json.dumps(text, ensure_ascii=False)[1:-1] for text in plain}


def _is_secret(name: str, value: str) -> bool:
    # Hiding a stand-in such as "password" or "12345678" would corrupt answers and numbers.
    if len(value) < 8 or (len(value) < 16 and (value.isalpha() or value.isdigit())):
        return False
    if name in _named_by_users:
        return True
    if _WHERE_IT_IS_KEPT.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    # So would hiding the "created_at" of a SORT_KEY.
    return bool(_ANY_KEY_NAME.search(name)) and (len(value) >= 16 or any(map(str.isdigit, value)))


def encodable(text: str) -> str:
    """Half of a surrogate pair, as a cut-off emoji leaves, cannot be written as UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, at any depth of dicts, lists, tuples and dataclasses."""
    if isinstance(value, str):
        return change(value)
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, (list, tuple)):
        items = [map_strings(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return type(value)(**{name: map_strings(getattr(value, name), change) for name in names})
    return value


def redact_data(value: Any) -> Any:
    """Hide the environment's secrets in every string. Do so before any is escaped, cut or wrapped."""
    secrets = _secrets()

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, MASK)
        return encodable(text)

    return map_strings(value, hide)


def redact(text: str) -> str:
    return str(redact_data(text))


def redact_error(text: str) -> str:
    """Also hide whatever looks like a key: providers and gateways quote keys that we never saw."""
    text = redact(text)
    # Nothing grades an error, so here a key that is too plain for ``redact`` can be hidden too.
    for key in filter(None, (os.environ.get(name, "").strip() for name in list(_named_by_users))):
        text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", MASK, text)
    return _KEY_SHAPE.sub(MASK, text)


def conceal(text: str) -> str:
    """Replace each secret by a marker that ``reveal`` undoes: its variable, and a check of its value."""
    secrets = _secrets()
    # Text that only looks like a marker is marked too, so that it never turns into a key.
    present = [secret for secret in [*secrets, _MARKER_OPENING] if secret in text]
    if not present:
        return text

    def marker(found: re.Match[str]) -> str:
        if found[0] == _MARKER_OPENING:
            return "[redacted::]"
        return f"[redacted:{secrets[found[0]]}:{_check(found[0])}]"

    return re.sub("|".join(map(re.escape, present)), marker, text)


def reveal(text: str) -> str | None:
    """The text that was concealed, or None if one of its secrets is unset or different here."""

    def secret(marker: re.Match[str]) -> str:
        name, check = marker.groups()
        if not name:
            return _MARKER_OPENING
        spellings = {_check(spelling): spelling for spelling in _spellings(os.environ[name].strip())}
        restored = spellings[check]
        # The run that stored it may have had a reason to hide it that this one lacks.
        treat_as_secret(name)
        return restored

    try:
        return _MARKER.sub(secret, text)
    except KeyError:
        return None


def _check(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:6]


def disguise(text: str) -> str:
    """Replace each secret by a worthless one of its shape, so that a reader still sees a key."""
    for secret, name in _secrets().items():
        if secret in text:
            text = text.replace(secret, _stand_in(name))
    return text


def _stand_in(name: str) -> str:
    secret, alphabet = os.environ[name].strip(), string.ascii_letters + string.digits
    known = _KEY_PREFIX.match(secret)
    prefix = known[0] if known else ""
    # It is drawn from the name, so it cannot be used to test guesses of the value.
    noise = hashlib.shake_256(name.encode(errors="replace")).digest(len(secret) - len(prefix))
    return prefix + "".join(alphabet[byte % len(alphabet)] for byte in noise)
