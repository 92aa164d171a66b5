"""Orders and splits that depend on a case's id alone, so they survive edits to the file."""

import hashlib
from collections.abc import Iterator, Sequence
from math import ceil

FIRST_ROUND = 20


def uniform_hash(case_id: str, purpose: str) -> float:
    """A number in [0, 1) that is as good as random, and fixed for this id and purpose."""
    digest = hashlib.sha256(f"{purpose}\0{case_id}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def rounds(ids: Sequence[str], seed: int) -> Iterator[list[int]]:
    """Positions of the cases in a seeded random order, in rounds that each add a quarter.

    Stopping only between rounds keeps the result apart from the order in which replies arrive.
    """
    order = sorted(range(len(ids)), key=lambda position: uniform_hash(ids[position], f"order {seed}"))
    start = 0
    while start < len(order):
        end = start + max(FIRST_ROUND, ceil(start / 4))
        yield order[start:end]
        start = end
