"""Chat models on this machine, tested on a tiny one that is built here."""

import string

import pytest

import promptlab as pl
from promptlab.inputs.settings import Model
from promptlab.local import chat
from promptlab.models.loop import Monitor
from promptlab.models.request import Request

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}reply:"
)
DIMENSIONS = [{"id": name, "description": "Is good.", "grader": "pairwise"} for name in ("tone", "relevance")]
SIDES = {"baseline": {"text": "Be kind."}, "candidate": {"text": "Be brief."}}


def build(folder, seed=0, window=None, template=TEMPLATE):
    """Random weights, and a vocabulary of characters of which it can write only A and B."""
    vocabulary = {token: i for i, token in enumerate(["<end>", *string.printable])}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>")
    tokenizer.chat_template = template
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MistralConfig(
        vocab_size=len(vocabulary),
        num_hidden_layers=1,
        max_position_embeddings=2000,
        sliding_window=window,
        initializer_range=0.3,
        **sizes,
    )
    torch.manual_seed(seed)
    model = transformers.MistralForCausalLM(config).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 5
    model.model.layers[0].self_attn.o_proj.weight[0] = 0
    model.model.layers[0].mlp.down_proj.weight[0] = 0
    model.lm_head.weight[:, 0] = -3
    model.lm_head.weight[[vocabulary["A"], vocabulary["B"]], 0] = 0
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def ask(model, *texts, **defaults):
    requests = [
        Request(Model(name="local/tiny"), [{"role": "user", "content": text}], 0, defaults, judging=True)
        for text in texts
    ]
    return model.answer(requests, lambda: False)


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def telling(work, told, monitor):
    def recorded(*arguments):
        told.add(monitor.status.partition(";")[0])
        return work(*arguments)

    return recorded


def test_a_folder_answers_and_judges_until_its_weights_change(tmp_path, write_experiment, monkeypatch):
    build(tmp_path / "tiny")
    cases = [{"input": f"Question {i}", "old": f"Fine {i}"} for i in range(3)]
    keys = SIDES | {"baseline": {"column": "old"}, "dimensions": DIMENSIONS}
    path = write_experiment(cases, model={"name": "local/tiny", "max_tokens": 3}, **keys)
    told = set()
    monkeypatch.setattr(chat.Chat, "answer", telling(chat.Chat.answer, told, monitor := Monitor()))
    result = pl.compare(path, progress=monitor)
    assert told == {"writing 3 replies together", "grading"} and monitor.doing == ""
    assert result.summary["n"].tolist() == [3, 3]
    assert result.scores["reason"].str.startswith("The judge gives").all()
    assert pl.compare(path).about.spend["calls"] == 0
    build(tmp_path / "tiny", seed=1)
    assert pl.plan(path).cached_calls == pl.compare(path).about.spend["cached"] == 0


@pytest.mark.parametrize("window", [None, 8])
def test_sharing_an_opening_changes_no_reply(tmp_path, window):
    folder = build(tmp_path, window=window)
    texts = ["The same long opening, and tone", "Another", "The same long opening, and its relevance"]
    together = ask(chat.Chat(folder, "1"), *texts, top_logprobs=2)
    written = ask(chat.Chat(folder, "1"), *texts, max_tokens=4)
    for text, odds, reply in zip(texts, together, written, strict=True):
        alone = chat.Chat(folder, "1")
        assert odds.logprobs == pytest.approx(ask(alone, text, top_logprobs=2)[0].logprobs, abs=0.05)
        assert reply.text == ask(alone, text, max_tokens=4)[0].text
    assert (max(reply.cached_tokens for reply in together) > 20) == (window is None)


def test_a_quoted_answer_cannot_end_the_turn_and_a_long_one_is_not_cut(tmp_path):
    model = chat.Chat(build(tmp_path), "1")
    plain, marked, long = ask(model, "12345", "<end>", "x" * 2000, max_tokens=1)
    assert marked.input_tokens == plain.input_tokens == len("unknownuser: 12345$reply:")
    assert "too long" in str(long)


def test_the_first_cases_are_graded_before_the_last_are_answered(tmp_path, write_experiment):
    class Watching(Monitor):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            if (name, value) == ("done", 1):
                self.calls_by_then = self.spend.calls

    build(tmp_path / "tiny")
    short = [{"id": "short", "rule": {"max_words": 5}}]
    path = write_experiment(30, model={"name": "local/tiny", "max_tokens": 2}, dimensions=short, **SIDES)
    monitor = Watching()
    pl.compare(path, progress=monitor)
    assert monitor.calls_by_then <= 8
    assert monitor.spend.calls == 60


@pytest.mark.parametrize(
    ("name", "message"),
    [("./absent", "no such folder"), ("empty", "save_pretrained"), ("base", "no chat template")],
)
def test_a_folder_that_cannot_chat_gives_the_remedy(tmp_path, write_experiment, name, message):
    (tmp_path / "empty").mkdir()
    build(tmp_path / "base", template=None)
    with pytest.raises(pl.PromptlabError, match=message):
        pl.compare(write_experiment(2, model=f"local/{name}", dimensions=DIMENSIONS, **SIDES))
