"""The record of how a result came about."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from promptlab import __version__


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class About:
    """Settings are plain dicts, as the experiment file holds them, so any later release can read them."""

    experiment: str = ""
    time: str = field(default_factory=now)
    release: str = __version__
    fingerprint: str = ""
    """A hash of all that the result depends on; it changes when the result goes stale."""
    intent: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    prompts: dict[str, str | None] = field(default_factory=dict)
    prompt_hashes: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] | None = None
    judge: dict[str, Any] | None = None
    dimensions: list[dict[str, Any]] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    spend: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    part: str = "all"
    """Which cases were used: "all", "iteration" or "held-back"."""
    held_back_uses: int = 0

    @property
    def when(self) -> str:
        return f"{self.time[:16].replace('T', ' ')} UTC"
