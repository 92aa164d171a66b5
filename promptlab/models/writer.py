"""The small language model that writes answers with no key."""

import functools
from collections.abc import Callable
from typing import Any

from promptlab.errors import import_extra
from promptlab.inputs.cases import message_text
from promptlab.models import hub
from promptlab.models.request import CallError, Reply, Request
from promptlab.models.responses import answer_text

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = {"max_tokens", "temperature", "top_p", "seed"}
MAX_TOKENS = 128

_BATCH_TOKENS = 12_000


@functools.cache
def _load() -> tuple[Any, Any]:
    return hub.load(NAME, "AutoModelForCausalLM")


def write(requests: list[Request], abandoned: Callable[[], bool]) -> list[Reply | CallError]:
    """Answer requests that share their settings. Decoding is greedy unless a temperature is set."""
    tokenizer, model = _load()
    room = model.config.max_position_embeddings - (requests[0].output_limit or MAX_TOKENS)
    prompts = [_encode(tokenizer, request) for request in requests]
    fitting = [prompt for prompt in prompts if len(prompt) <= room]
    size = max(1, _BATCH_TOKENS // max(map(len, fitting), default=1))
    replies = iter(
        [
            r
            for i in range(0, len(fitting), size)
            for r in _generate(fitting[i : i + size], requests[0], abandoned)
        ]
    )
    too_long = CallError(f"The input is too long for the local model, which reads {room:,} tokens.")
    return [next(replies) if len(prompt) <= room else too_long for prompt in prompts]


def _encode(tokenizer: Any, request: Request) -> list[int]:
    turns = [{"role": m["role"], "content": message_text(m)} for m in request.messages]
    text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return list(tokenizer(text.encode(errors="replace").decode(), verbose=False)["input_ids"])


def _generate(prompts: list[list[int]], request: Request, abandoned: Callable[[], bool]) -> list[Reply]:
    torch, (tokenizer, model) = import_extra("torch", "local"), _load()
    settings, end, limit = request.settings, tokenizer.eos_token_id, request.output_limit or MAX_TOKENS
    sampling = (
        {"temperature": float(settings["temperature"]), "top_p": settings.get("top_p", 1.0)}
        if settings.get("temperature")
        else {}
    )
    if "seed" in settings:
        torch.manual_seed(settings["seed"] + request.repeat)
    # The opening that all prompts share is read once. Padding goes after it, where it is masked out.
    shared = next((i for i, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), None)
    shared = min(map(len, prompts)) - 1 if shared is None else shared
    width = max(map(len, prompts))
    ids = [p[:shared] + [end] * (width - len(p)) + p[shared:] for p in prompts]
    mask = [[1] * shared + [0] * (width - len(p)) + [1] * (len(p) - shared) for p in prompts]
    with torch.inference_mode():
        past = model(torch.tensor([ids[0][:shared]]), logits_to_keep=1).cache
        past.batch_repeat_interleave(len(prompts))
        output = model.generate(
            torch.tensor(ids),
            attention_mask=torch.tensor(mask),
            cache=past,
            max_new_tokens=limit,
            do_sample=bool(sampling),
            pad_token_id=end,
            stopping_criteria=[lambda ids, scores, **_: torch.full((len(ids),), abandoned())],
            **sampling,
        )
    written = [row[: row.index(end)] if end in row else row for row in output[:, width:].tolist()]
    texts = [tokenizer.decode(new, skip_special_tokens=True).strip() for new in written]
    return [
        Reply(
            answer_text(text),
            hub.version(NAME),
            len(prompt),
            len(new),
            truncated=len(new) >= limit,
            message={"role": "assistant", "content": text},
        )
        for text, prompt, new in zip(texts, prompts, written, strict=True)
    ]
