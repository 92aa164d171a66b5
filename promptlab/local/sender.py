"""The keyless sender: requests wait a moment, and then the small models answer them in batches."""

import asyncio
import functools
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from promptlab.cases.loading import message_text
from promptlab.errors import PromptlabError, import_extra, listing
from promptlab.inputs.settings import Model
from promptlab.local import hub, nli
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


_BATCH = 32
_waiting: list[tuple[Request, "asyncio.Future[Reply]"]] = []
_workers: set["asyncio.Task[None]"] = set()


class LocalSender:
    # There is no server to overload, and full batches are the quickest.
    remote, capacity = False, 16_384

    def prepare(self, model: Model) -> None:
        if unknown := model.settings.keys() - SETTINGS:
            raise PromptlabError(
                f"The local model cannot use {listing(unknown)}. It takes {listing(sorted(SETTINGS))}."
            )
        import_extra("torch", "local")
        import_extra("transformers", "local")

    async def send(self, request: Request) -> Reply:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        _waiting.append((request, reply))
        if all(worker.done() for worker in _workers):
            _workers.clear()
            _workers.add(asyncio.create_task(_work()))
        return await reply

    def close(self) -> None:
        """The models stay loaded for the next run."""


async def _work() -> None:
    await asyncio.sleep(0.05)
    while waiting := [item for item in _waiting if not item[1].done()]:
        batch = [item for item in waiting if _kind(item[0]) == _kind(waiting[0][0])][:_BATCH]
        _waiting[:] = waiting
        requests, futures = [request for request, _ in batch], [future for _, future in batch]
        results: Sequence[Reply | Exception]
        try:
            # Not a daemon thread: torch aborts the process if Python exits in the middle of an operation.
            results = await asyncio.to_thread(_run, requests, lambda f=futures: all(x.done() for x in f))  # type: ignore[misc]
        except Exception as error:
            results = [error] * len(batch)
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
    _waiting.clear()


def _kind(request: Request) -> object:
    # Requests with the same opening can share the work of reading it.
    opening = [m for m in request.messages[:1] if m["role"] == "system" and not request.pairs]
    return bool(request.pairs), request.settings, request.repeat, str(opening)[:80]


def _run(requests: list[Request], abandoned: Callable[[], bool]) -> list[Reply | CallError]:
    started = time.monotonic()
    if requests[0].pairs:
        results: list[Reply | CallError] = [_classify(r) for r in requests if not abandoned()]
        results += [CallError("Stopped.")] * (len(requests) - len(results))
    else:
        results = write(requests, abandoned)
    each = (time.monotonic() - started) / len(requests)
    return [replace(result, latency=each) if isinstance(result, Reply) else result for result in results]


def _classify(request: Request) -> Reply | CallError:
    return Reply(json.dumps(nli.classify(request.pairs)), nli.version())
