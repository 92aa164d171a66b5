"""The entailment model behind the keyless judge."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from promptlab.errors import PromptlabError, import_extra
from promptlab.local import hub
from promptlab.redaction import redact

NAME = "cross-encoder/nli-deberta-v3-small"

_LABELS = ("entailment", "neutral", "contradiction")
# Positions are relative, so the model can read past the 512 tokens it was trained on. Its memory grows with
# the square of the length, hence a limit.
_MAX_TOKENS = 2048
_BATCH_TOKENS = 1024
# The tokenizer cannot be shared between threads, and two first calls must not both load the model.
_lock = threading.Lock()


def version() -> str:
    return hub.version(NAME)


def classify(pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float, float]]:
    """The probabilities of entailment, neutral and contradiction for each (premise, hypothesis)."""
    if not pairs:
        return []
    torch = import_extra("torch", "local")
    distinct = list(dict.fromkeys(pairs))
    found: dict[tuple[str, str], tuple[float, float, float]] = {}
    with _lock, torch.inference_mode():
        tokenizer, model = _load()
        columns = [model.config.label2id[label] for label in _LABELS]
        encoded = [_encode(tokenizer, pair) for pair in distinct]
        for batch in _batches([len(item["input_ids"]) for item in encoded]):
            inputs = tokenizer.pad([encoded[i] for i in batch], return_tensors="pt")
            rows = model(**inputs).logits.softmax(-1)[:, columns].tolist()
            found.update((distinct[i], tuple(row)) for i, row in zip(batch, rows, strict=True))
    return [found[pair] for pair in pairs]


def _encode(tokenizer: Any, pair: tuple[str, str]) -> Any:
    # JSON can carry half of a surrogate pair, which the tokenizer rejects.
    premise, hypothesis = (text.encode(errors="replace").decode() for text in pair)
    encoded = tokenizer(premise, hypothesis, truncation=False, verbose=False)
    if (length := len(encoded["input_ids"])) > _MAX_TOKENS:
        start = redact(max(premise, hypothesis, key=len))[:40]
        raise PromptlabError(
            f'The text that starts "{start}" makes a pair of {length} '
            f"tokens, and the local judge reads {_MAX_TOKENS} at once. Shorten it or use another judge."
        )
    return encoded


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Group indices by length, since padding costs as much as text."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    yield batch


@functools.cache
def _load() -> tuple[Any, Any]:
    return hub.load(NAME, "AutoModelForSequenceClassification")
