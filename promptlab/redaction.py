"""Keeps keys out of everything that is stored or shown."""

import os
import re
from collections.abc import Iterable

MASK = "[redacted]"

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|PASSWORD|PASSWD|CREDENTIALS?)(_ID|_\d+)?$|SECRET|API_?KEY", re.IGNORECASE
)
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
    names = [name for name in os.environ if name in _named_by_users or _SECRET_NAME.search(name)]
    values = {os.environ[name].strip() for name in names}
    # Hiding a stand-in such as "password" or "12345678" would corrupt answers and numbers.
    real = [v for v in values if len(v) >= 16 or (len(v) >= 8 and not v.isalpha() and not v.isdigit())]
    return sorted(real, key=len, reverse=True)


def redact(text: str, known: Iterable[str] | None = None) -> str:
    """Hide the environment's secrets. Pass ``known`` to read the environment once for many texts."""
    for secret in secrets() if known is None else known:
        text = text.replace(secret, MASK)
    # Half of a surrogate pair, as a cut-off emoji leaves, cannot be written as UTF-8.
    return text if text.isascii() else text.encode(errors="replace").decode()


def redact_error(text: str) -> str:
    """Also hide whatever looks like a key: providers and gateways quote keys that we never saw."""
    return _KEY_SHAPE.sub(MASK, redact(text))
