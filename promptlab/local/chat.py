"""A chat model on this machine. It writes answers, or gives the odds of a reply's first token."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from promptlab.cases.loading import message_text
from promptlab.errors import PromptlabError, import_extra
from promptlab.local import hub
from promptlab.models.request import CallError, Reply, Request
from promptlab.models.responses import answer_text
from promptlab.redaction import encodable

MAX_TOKENS, _MAX_JUDGE_TOKENS = 128, 1024

_BATCH_TOKENS = 12_000
# Some chat templates write today's date, which must not move a verdict.
_UNDATED = "{% macro strftime_now(form) %}unknown{% endmacro %}"


class Chat:
    def __init__(self, source: hub.Source, version: str) -> None:
        self._torch, transformers = import_extra("torch", "local"), import_extra("transformers", "local")
        device = self._torch.accelerator.current_accelerator(check_available=True)
        # bfloat16 is three times as quick on a CPU that has it, and far slower on one that does not.
        native = self._torch.cpu._is_avx512_bf16_supported()
        dtype = "auto" if device else "bfloat16" if native else "float32"
        self._tokenizer, model = hub.load(source, "AutoModelForCausalLM", dtype)
        if not self._tokenizer.chat_template:
            raise PromptlabError(f'"{source}" has no chat template. Name its chat or instruct version.')
        # It would close up spaces that the model wrote, and some tokenizers warn of it.
        self._tokenizer.clean_up_tokenization_spaces = False
        self._model, self._version = model.to(device or "cpu"), version
        # A sliding window or a recurrent state cannot be cut back, or padded in the middle.
        layers = transformers.DynamicCache(config=model.config).layers
        self._shares = all(type(layer) is transformers.DynamicLayer for layer in layers)
        self._last_read: tuple[list[int], Any] = [], None

    def answer(self, requests: list[Request], abandoned: Callable[[], bool]) -> list[Reply | CallError]:
        """Answer requests that share their settings."""
        first = requests[0]
        limit = first.output_limit or (_MAX_JUDGE_TOKENS if first.judging else MAX_TOKENS)
        room = getattr(self._model.config.get_text_config(), "max_position_embeddings", 2**20) - limit
        prompts = [self._encode(request) for request in requests]
        # In this order each prompt follows the one that is most like it.
        fitting = sorted((i for i, p in enumerate(prompts) if len(p) <= room), key=prompts.__getitem__)
        top = first.settings.get("top_logprobs")
        size = 1 if top else max(1, _BATCH_TOKENS // max(map(len, prompts)))
        replies: dict[int, Reply] = {}
        with self._torch.inference_mode():
            while fitting and not abandoned():
                part, fitting = fitting[:size], fitting[size:]
                batch = [prompts[i] for i in part]
                found = [self._odds(batch[0], top)] if top else self._write(batch, first, limit, abandoned)
                replies.update(zip(part, found, strict=True))
        too_long = CallError(f"The input is too long for the local model, which reads {room:,} tokens.")
        return [replies.get(i, too_long) for i in range(len(prompts))]

    def _encode(self, request: Request) -> list[int]:
        turns = [{"role": m["role"], "content": encodable(message_text(m))} for m in request.messages]
        template = self._tokenizer.get_chat_template()
        try:
            encoded = self._tokenizer.apply_chat_template(
                turns,
                chat_template=_UNDATED + template if request.judging else template,
                add_generation_prompt=True,
                enable_thinking=False,
                # A quoted answer must not be able to end the turn and speak as the judge.
                sanitize_control_tokens=request.judging,
                tokenizer_kwargs={"verbose": False},
            )
        except import_extra("jinja2", "local").TemplateError as error:
            raise PromptlabError(f"{request.model.name} refuses these messages: {error}") from None
        return list(encoded["input_ids"])

    def _tensor(self, rows: list[list[int]]) -> Any:
        return self._torch.tensor(rows, device=self._model.device)

    def _shared(self, prompts: list[list[int]]) -> int:
        """How many tokens they all open with. Each keeps at least one of its own."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        return len(list(takewhile(lambda column: len(set(column)) == 1, columns))) if self._shares else 0

    def _odds(self, prompt: list[int], top: int) -> Reply:
        """A case's dimensions differ only in their last lines, so the rest is read once."""
        (earlier, past), self._last_read = self._last_read, ([], None)
        if shared := self._shared([earlier, prompt]):
            past.crop(shared - len(earlier))
        rest = self._tensor([prompt[shared:]])
        output = self._model(rest, cache=past if shared else None, use_cache=self._shares, logits_to_keep=1)
        self._last_read = prompt, output.get("cache")
        logprobs, ids = output.logits[0, -1].float().log_softmax(-1).topk(top)
        tokens = [self._tokenizer.decode([token]) for token in ids.tolist()]
        # Several tokens can spell the same text, and the likeliest of them is kept.
        likeliest = dict(zip(tokens[::-1], logprobs.tolist()[::-1], strict=True))
        return Reply(tokens[0], self._version, len(prompt), 1, shared, logprobs=likeliest)

    def _write(
        self, prompts: list[list[int]], request: Request, limit: int, abandoned: Callable[[], bool]
    ) -> list[Reply]:
        """Decoding is greedy unless a temperature is set."""
        settings, end = request.settings, self._tokenizer.eos_token_id
        others = self._model.generation_config.eos_token_id
        ends = [
            token for token in [end, *(others if isinstance(others, list) else [others])] if token is not None
        ]
        options: dict[str, Any] = {"do_sample": bool(settings.get("temperature"))}
        if options["do_sample"]:
            options |= {"temperature": float(settings["temperature"]), "top_p": settings.get("top_p", 1.0)}
        if "seed" in settings:
            self._torch.manual_seed(settings["seed"] + request.repeat)
        # The opening that all prompts share is read once. Padding goes after it, where it is masked out.
        shared, width = self._shared(prompts), max(map(len, prompts))
        ids = [p[:shared] + [ends[0]] * (width - len(p)) + p[shared:] for p in prompts]
        mask = [[1] * shared + [0] * (width - len(p)) + [1] * (len(p) - shared) for p in prompts]
        if shared:
            opening = self._tensor([ids[0][:shared]])
            options["cache"] = self._model(opening, use_cache=True, logits_to_keep=1).cache
            options["cache"].batch_repeat_interleave(len(prompts))
        output = self._model.generate(
            self._tensor(ids),
            attention_mask=self._tensor(mask),
            max_new_tokens=limit,
            use_cache=True,
            eos_token_id=ends,
            pad_token_id=ends[0],
            stopping_criteria=[lambda ids, scores, **_: ids.new_full((len(ids),), abandoned()).bool()],
            **options,
        )
        replies = []
        for prompt, row in zip(prompts, output[:, width:].tolist(), strict=True):
            new = list(takewhile(lambda token: token not in ends, row))
            text = self._tokenizer.decode(new, skip_special_tokens=True).strip()
            reply = Reply(
                answer_text(text), self._version, len(prompt), len(new), truncated=len(new) >= limit
            )
            replies.append(replace(reply, message={"role": "assistant", "content": text}))
        return replies


loaded = functools.lru_cache(maxsize=4)(Chat)
"""The models stay loaded for the next run."""
