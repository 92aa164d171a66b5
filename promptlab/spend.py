"""What a run paid."""

from dataclasses import dataclass


@dataclass
class Spend:
    """What this run paid for, apart from what it found in the cache. ``cost`` covers the priced calls."""

    calls: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced: int = 0

    def __str__(self) -> str:
        price = dollars(self.cost)
        if self.unpriced:
            price = (
                "cost unknown"
                if self.unpriced >= self.calls
                else f"{price} and {self.unpriced:,} calls of unknown cost"
            )
        return f"{self.calls:,} new calls, {self.cached:,} cached, {price}"


def dollars(amount: float) -> str:
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"
