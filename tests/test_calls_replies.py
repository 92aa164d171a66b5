"""Single calls: what is sent, and how each kind of reply is read."""

import json

import psutil
import pytest
from aiohttp import web
from calling import Holding, ask, assert_clean, fair, judging
from scripted import Call, Server, completion, failure

import promptlab as pl
from promptlab.graders.questions import Winner
from promptlab.inputs.settings import Model
from promptlab.models import limits, senders
from promptlab.models.budget import price
from promptlab.models.request import CallError
from promptlab.models.responses import answer_text

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")


@pytest.mark.parametrize("status", [429, 500])
def test_the_libraries_add_no_retries_of_their_own(job, tmp_path, status):
    job.server.script = lambda call: failure(status)
    with pytest.raises(CallError, match=str(status)):
        ask(tmp_path, job.model())
    assert len(job.server.calls) == 1 + limits.RETRIES


def test_a_call_that_never_ends_names_the_timeout(job, tmp_path):
    job.server.script = Holding(0)
    with pytest.raises(CallError, match="raise its `timeout`"):
        ask(tmp_path, job.model(timeout=0.05))
    job.server.script.drain(job.server)


@pytest.mark.parametrize(
    "header",
    [{"Retry_After": 7200}, {"retry_after_ms": 7_200_000}, {"Retry_After": "Fri, 01 Jan 2100 00:00:00 GMT"}],
)
def test_a_wait_of_hours_stops_the_run(job, tmp_path, header):
    job.server.script = lambda call: failure(429, **header)
    with pytest.raises(pl.PromptlabError, match="asks for a wait"):
        ask(tmp_path, job.model())


CALLED = {"id": "call_8f3", "type": "function", "function": {"name": "look_up", "arguments": '{"order": 7}'}}


@pytest.mark.parametrize(
    ("content", "message", "text"),
    [
        (None, {"refusal": "I can't help with that."}, "I can't help with that."),
        (None, {}, ""),
        ("", {}, ""),
        ("こんにちは", {}, "こんにちは"),
        ("Done.", {"finish_reason": "eos_of_its_own"}, "Done."),
    ],
)
def test_refusals_and_empty_texts_are_answers(job, tmp_path, content, message, text):
    job.server.script = lambda call: completion(content, "m", **message)
    assert ask(tmp_path, job.model()).text == text


def test_tool_calls_are_an_answer_without_their_ids(job, tmp_path):
    job.server.script = lambda call: completion(None, "m", "tool_calls", tool_calls=[CALLED])
    found = json.loads(ask(tmp_path, job.model()).text)
    assert found == {"tool_calls": [{"name": "look_up", "arguments": {"order": 7}}]}


def test_the_whole_message_is_kept_beside_the_answer(job, tmp_path):
    extras = {"tool_calls": [CALLED], "reasoning_content": "Hm."}
    job.server.script = lambda call: completion("Looking.", "m", "tool_calls", **extras)
    fresh, cached = ask(tmp_path, job.model()), ask(tmp_path, job.model())
    assert fresh.message == cached.message
    assert cached.message["tool_calls"][0]["id"] == "call_8f3"
    assert (cached.message["content"], cached.message["reasoning_content"]) == ("Looking.", "Hm.")
    assert "Hm." not in cached.text


THINKING, SAYING = {"type": "thinking", "thinking": "Billing?"}, {"type": "text", "text": "shipping"}
REASONED = [
    "<think>Billing? No.</think>\n\nshipping",
    "\n<thinking>\nBilling?\n</thinking>shipping",
    "<reasoning>Billing?</reasoning> <think>No.</think> shipping",
    "Billing? No.\n</think>\n\nshipping",
    "Not billing</think>shipping",
]


@pytest.mark.parametrize("content", [*REASONED, [THINKING, SAYING]])
def test_reasoning_is_no_part_of_a_cell_or_a_functions_answer(content):
    assert answer_text(content) == answer_text({"role": "assistant", "content": content}) == "shipping"


@pytest.mark.parametrize("content", REASONED)
def test_reasoning_is_no_part_of_a_models_answer(job, tmp_path, content):
    job.server.script = lambda call: content
    assert ask(tmp_path, job.model()).text == "shipping"


@pytest.mark.parametrize(
    "text",
    [
        "Wrap it in <think>...</think> tags.",
        "End with `</think>`, then answer.",
        "The </think> tag closes it.",
        "<think> is a tag.",
        "So:\n```\n</think>\n```",
        '{"closing": "It ends.</think>"}',
    ],
)
def test_text_that_mentions_the_tag_stays(text):
    assert answer_text(text) == text


@pytest.mark.parametrize(
    ("content", "finish"),
    [("", "length"), (None, "length"), (None, None), ("<think>Is it", "length"), ("<think>Is it", "stop")],
)
def test_a_reply_that_ends_before_its_answer_fails_and_is_not_cached(job, tmp_path, content, finish):
    job.server.script = lambda call: completion(content, "m", finish)
    for runs in (1, 2):
        with pytest.raises(CallError, match="max_tokens"):
            ask(tmp_path, job.model())
        assert len(job.server.calls) == runs


def test_a_reply_that_a_filter_withheld_is_missing(job, tmp_path):
    job.server.script = lambda call: completion(None, "m", "content_filter")
    with pytest.raises(CallError, match="content policy"):
        ask(tmp_path, job.model())
    assert len(job.server.calls) == 1


@pytest.mark.parametrize("reason", ["length", "max_tokens", "model_length"])
def test_a_truncated_verdict_is_never_repaired_or_cached(job, tmp_path, reason):
    job.server.script = lambda call: completion('{"winner": "A", "reason": "Bec', "m", reason)
    for runs in (1, 2):
        with pytest.raises(CallError, match=r"truncated.*max_tokens"):
            ask(tmp_path, job.model(), Winner)
        assert len(job.server.calls) == runs


@pytest.mark.parametrize(
    ("setting", "status", "said"),
    [
        ("temperature", 400, "Unsupported value: 'temperature' does not support 0 with this model."),
        ("response_format", 400, "This response_format type is unavailable now"),
        ("response_format", 500, "json_schema is not supported by this backend"),
    ],
)
def test_a_refused_default_is_dropped_and_recorded(job, setting, status, said):
    job.server.script = lambda call: failure(status, said) if setting in call.body else fair(call)
    result = job.run()
    assert_clean(result)
    assert set(result.judgments["dropped"]) == {setting}
    assert all("JSON" in call.system for call in job.server.calls if judging(call))
    assert job.run().about.spend["calls"] == 0


def test_the_users_own_setting_is_never_dropped(job):
    job.server.script = lambda call: failure(400, "Unsupported value: 'temperature' does not support 0.5.")
    with pytest.raises(pl.PromptlabError, match="Change or remove the model's `temperature`"):
        job.run(model=job.model(temperature=0.5))
    assert {call.body["temperature"] for call in job.server.calls} == {0.5}


def test_a_default_that_litellm_itself_refuses_is_dropped(sdk_job):
    result = sdk_job.run(judge={"name": "o3-mini", "api_base": sdk_job.server.url})
    assert_clean(result)
    assert set(result.judgments["dropped"]) == {"temperature"}


def test_settings_reach_the_server(job, tmp_path):
    settings = {"max_tokens": 9, "extra_body": {"top_k": 3}, "extra_headers": {"X-Team": "qa"}}
    ask(tmp_path, job.model(rpm=600, **settings))
    (call,) = job.server.calls
    assert (call.body["max_tokens"], call.body["top_k"], call.headers["x-team"]) == (9, 3, "qa")
    assert not call.body.keys() & {"rpm", "extra_body", "extra_headers", "api_base"}


def test_an_adapter_that_edits_its_arguments_cannot_change_cache_keys(job, tmp_path, monkeypatch):
    litellm = senders.import_litellm()
    send, defaults = litellm.acompletion, {"response_format": {"type": "json_object"}}

    async def editing(**arguments):
        arguments["response_format"]["type"] = "text"
        return await send(**arguments)

    monkeypatch.setattr(litellm, "acompletion", editing)
    ask(tmp_path, job.model(), defaults=defaults)
    assert defaults == {"response_format": {"type": "json_object"}}


def test_an_unknown_cost_is_not_zero(job):
    result = job.run()
    assert result.outputs["cost"].isna().all()
    assert result.about.spend["unpriced"] == result.about.spend["calls"] > 0


def test_prices_come_from_the_list_or_the_experiment():
    assert price(Model(name="openai/gpt-4o-2024-08-06"), 1_000_000, 100_000) == pytest.approx(3.5)
    assert price(Model(name="gpt-4o-2024-08-06"), 1_000_000, 0, 1_000_000) == pytest.approx(1.25)
    assert (
        price(Model(name="mistral-large-latest"), 1, 1)
        == price(Model(name="mistral/mistral-large-latest"), 1, 1)
        > 0
    )
    assert price(Model(name="hosted_vllm/gpt-4o-2024-08-06"), 1, 1) is None
    assert price(Model(name="a/b", input_cost_per_token=1, output_cost_per_token=2), 3, 4) == 11


def test_runs_share_their_sockets(job, tmp_path):
    for repeat in range(10):
        ask(tmp_path, job.model(), repeat=repeat)
    port = int(job.server.url.split(":")[2].removesuffix("/v1"))
    ours = [link for link in psutil.Process().net_connections() if link.raddr and link.raddr.port == port]
    assert len(ours) <= 2


class AnthropicServer(Server):
    """The same scripts, behind the Messages protocol."""

    base, route = "", "/v1/messages"

    async def _handle(self, request):
        body = await request.json()
        turns = [{"role": "system", "content": body["system"]}, *body["messages"]]
        cached = 90 if "cache_control" in body["system"][0] else 0
        plain = [turn | {"content": turn["content"][0]["text"]} for turn in turns]
        self.calls.append(call := Call(body | {"messages": plain}, dict(request.headers), request))
        if len(self.calls) == 5:
            return failure(529, "Overloaded")
        reply = self.script(call)
        block = {"type": "text", "text": json.dumps(reply) if judging(call) else reply}
        if body.get("tools"):
            block = {"type": "tool_use", "id": "t1", "name": body["tools"][0]["name"], "input": reply}
        usage = {"input_tokens": 100 - cached, "cache_read_input_tokens": cached, "output_tokens": 20}
        ending = {"stop_reason": "end_turn", "usage": usage}
        if reply is None:
            ending |= {"stop_reason": "refusal", "content": []}
        return web.json_response({"id": "1", "role": "assistant", "model": "v7", "content": [block]} | ending)


@pytest.mark.parametrize("name", ["claude-sonnet-4-6", "claude-unlisted"])
def test_a_provider_with_another_protocol(sdk_job, monkeypatch, name):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-test-0123456789")
    with AnthropicServer(fair) as server:
        model = {"name": f"anthropic/{name}", "api_base": server.url}
        result = sdk_job.run(model=model)
        assert_clean(result)
        assert set(result.outputs["model"]) == {"v7"}
        assert {call.headers["x-api-key"] for call in server.calls} == {"sk-ant-test-0123456789"}
        assert sdk_job.run(model=model).about.spend["calls"] == 0


def test_anthropic_is_asked_to_cache_a_long_prompt_that_recurs_and_may_refuse_in_silence(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-test-0123456789")
    with AnthropicServer(lambda call: None) as server:
        model = {"name": "anthropic/claude-sonnet-4-6", "api_base": server.url}

        def twice(system):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
            return [ask(tmp_path, model, messages=messages, repeat=repeat) for repeat in (0, 1)]

        replies = twice("Be kind.") + twice("Be kind. " * 600)
    assert [(reply.text, reply.cached_tokens) for reply in replies] == [("", 0), ("", 0), ("", 0), ("", 90)]
    assert replies[3].cost == pytest.approx(replies[2].cost), "it must not make one side look cheaper"
    assert 0 < replies[3].saving < replies[3].cost
