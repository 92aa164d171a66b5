"""Keeps keys out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable

MASK = "[redacted]"

_SECRET_NAME = re.compile(
    r"(TOKEN|PASSWORD|PASSWD|CREDENTIALS?)(_ID|_\d+)?$|SECRET|(API|ACCESS|MASTER)_?KEY", re.IGNORECASE
)
_ANY_KEY_NAME = re.compile(r"KEY(_ID|_\d+)?$", re.IGNORECASE)
_KEY_SHAPE = re.compile(
    r"\b(?:sk|gsk|xai|pplx|hf|r8|nvapi)[-_][\w*.-]{8,}|\b(?:AIza|AKIA)[\w-]{12,}"
    r"|(?:(?<=bearer )|(?<=key=)|(?<=key: )|(?<=provided: ))[\w*.~+/=-]{12,}",
    re.IGNORECASE,
)
_named_by_users: set[str] = set()


def treat_as_secret(variable: str) -> None:
    """Hide this environment variable's value, whatever its name."""
    _named_by_users.add(variable)


def secrets() -> list[str]:
    """The secret values in the environment, longest first."""
    values = {value.strip() for name, value in list(os.environ.items()) if _is_secret(name, value.strip())}
    return sorted(values, key=len, reverse=True)


def _is_secret(name: str, value: str) -> bool:
    # Hiding a stand-in such as "password" or "12345678" would corrupt answers and numbers.
    if len(value) < 8 or (len(value) < 16 and (value.isalpha() or value.isdigit())):
        return False
    if name in _named_by_users or _SECRET_NAME.search(name):
        return True
    # So would hiding the "created_at" of a SORT_KEY.
    return bool(_ANY_KEY_NAME.search(name)) and (len(value) >= 16 or any(map(str.isdigit, value)))


def redact(text: str, known: Iterable[str] | None = None) -> str:
    """Hide the environment's secrets. Pass ``known`` to read the environment once for many texts."""
    for secret in secrets() if known is None else known:
        text = text.replace(secret, MASK)
    # Half of a surrogate pair, as a cut-off emoji leaves, cannot be written as UTF-8.
    return text if text.isascii() else text.encode(errors="replace").decode()


def redact_error(text: str) -> str:
    """Also hide whatever looks like a key: providers and gateways quote keys that we never saw."""
    text = redact(text)
    # Nothing grades an error, so here a key that is too plain for ``secrets`` can be hidden too.
    for key in filter(None, (os.environ.get(name, "").strip() for name in list(_named_by_users))):
        text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", MASK, text)
    return _KEY_SHAPE.sub(MASK, text)
