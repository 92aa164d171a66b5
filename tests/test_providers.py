"""What real providers send, through both senders, and what must follow. The wording is from their docs."""

import json
import re
import sys
import time
from datetime import date
from pathlib import Path

import pytest
from aiohttp import web
from calling import ask, assert_clean, fair
from scripted import completion

import promptlab as pl
from promptlab.inputs.settings import HOSTED_MODEL, Model
from promptlab.models import budget, loop, senders
from promptlab.models.request import CallError, Request
from promptlab.models.responses import read_exception

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
ROOT = Path(__file__).parent.parent
RELEASE_DATE = date(2027, 1, 4)
QUOTA = "You exceeded your current quota, please check your plan and billing details."
HI = [{"role": "user", "content": "Hi"}]


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def gemini_quota(period):
    violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}
    return error(
        QUOTA, status="RESOURCE_EXHAUSTED", details=[{"violations": [violation]}, {"retryDelay": "34s"}]
    )


def limits(**found):
    return {f"x-ratelimit-{name.replace('_', '-')}": value for name, value in found.items()}


SCHEMA = {"loc": ["body", "response_format", "type"], "msg": "Input should be 'text'", "input": "json_schema"}
ECHO = {"loc": ["body", "messages"], "msg": "Field required", "input": {"said": "temperature, no credits"}}
SPEND_CAP = {"error_code": "enforced_spend_limit_reached"}

# The status, the body, the headers, and the remedy that stops the run, or the kind of failure and its wait.
REPLIES = {
    "openai, no credit": (
        429,
        error("You have no credits remaining."),
        limits(reset_tokens="1s"),
        "Add credit",
    ),
    "openai, only the code": (429, error("Sorry.", code="insufficient_quota"), {}, "Add credit"),
    "openai, quota": (429, error(QUOTA), {}, "Add credit"),
    "openai, wait in words": (
        429,
        error("Rate limit. Please try again in 1m3.5s."),
        {},
        ("rate_limit", 63.5),
    ),
    "openai, tokens used up": (
        429,
        error("Rate limit reached."),
        limits(remaining_requests="9", reset_requests="20ms", remaining_tokens="0", reset_tokens="6m0s"),
        ("rate_limit", 360),
    ),
    "openai, never fits": (429, error("Request too large for m on tokens per min."), {}, ("permanent", None)),
    "openai, context": (400, error("The maximum context length is 8192 tokens."), {}, ("permanent", None)),
    "groq, the day's limit is far off": (
        429,
        error("Rate limit reached."),
        limits(remaining_requests="90", reset_requests="2h1m", remaining_tokens="12", reset_tokens="7.5s"),
        ("rate_limit", 7.5),
    ),
    "anthropic, credit": (400, error("Your credit balance is too low."), {}, "Add credit"),
    "anthropic, usage": (400, error("You have reached your specified API usage limits."), {}, "Add credit"),
    "anthropic, spend": (429, error("Over the threshold.", details=SPEND_CAP), {}, "Add credit"),
    "anthropic, overloaded": (529, error("Overloaded"), {}, ("transient", 0)),
    "dashscope, arrears": (400, error("Access denied.", code="Arrearage"), {}, "Add credit"),
    "dashscope, a minute": (
        429,
        error(f"{QUOTA} See error-code#token-limit", code="insufficient_quota"),
        {},
        ("rate_limit", None),
    ),
    "dashscope, free quota": (429, error("Free allocated quota exceeded."), {}, "Add credit"),
    "gemini, key": (400, [error("API key expired. Please renew the API key.")], {}, "Check the key"),
    "gemini, a day": (429, gemini_quota("Day"), {}, "day's quota"),
    "gemini, a minute": (429, [gemini_quota("Minute")], {}, ("rate_limit", 34)),
    "openrouter, in flight": (402, error("Budget exceeded."), {"Retry-After": "3"}, ("rate_limit", 3)),
    "openrouter, no credit": (402, error("Pay first."), {}, "Add credit"),
    "openrouter, guardrail": (403, error("Request blocked: prompt injection"), {}, ("permanent", None)),
    "openrouter, budget": (403, error("Budget limit exceeded", by="guardrail_budget"), {}, "Add credit"),
    "openrouter, reset": (429, error("Slow down."), limits(reset="4102444800000"), "asks for a wait"),
    "fastapi, schema": (422, {"detail": [SCHEMA]}, {}, ("refused_default", None)),
    "fastapi, echo": (422, {"detail": [ECHO]}, {}, ("permanent", None)),
    "tgi, schema": (422, "Cannot deserialize: unknown variant `json_schema`", {}, ("refused_default", None)),
    "ollama, schema": (400, {"error": "invalid JSON schema in format"}, {}, ("refused_default", None)),
    "a quoted case": (400, error("Content policy: 'what is my credit balance?'"), {}, ("permanent", None)),
    "no key": (401, "Who are you?", {}, "Check the key"),
    "no access": (403, {"detail": "Not for you."}, {}, "Check the key"),
    "no model": (404, {"error": "No such model."}, {}, "Check the model's name"),
}


@pytest.mark.parametrize(("status", "body", "headers", "outcome"), REPLIES.values(), ids=REPLIES)
def test_a_providers_error(job, status, body, headers, outcome):
    text = body if isinstance(body, str) else json.dumps(body)
    job.server.script = lambda call: web.Response(status=status, text=text, headers=headers)
    request = Request(
        Model(**job.model()), HI, defaults={"temperature": 0, "response_format": {"type": "text"}}
    )
    with pytest.raises((CallError, pl.PromptlabError), match=f"answered {status}") as caught:
        loop.run(senders.send(request))
    if isinstance(outcome, str):
        assert isinstance(caught.value, pl.PromptlabError) and outcome in str(caught.value)
    else:
        assert (caught.value.kind, caught.value.wait) == outcome


def reading(tokens):
    def script(call):
        return completion("Fine.", "m", usage={"prompt_tokens": tokens, "completion_tokens": 2})

    return script


def test_a_prompt_that_the_server_cut_is_an_error_until_it_fits(job, tmp_path):
    long = [{"role": "user", "content": "The parcel left our warehouse on Monday. " * 900}]
    job.server.script = reading(2050)
    with pytest.raises(CallError, match=r"read only 2,050 tokens.*OLLAMA_CONTEXT_LENGTH"):
        ask(tmp_path, job.model(), messages=long)
    job.server.script = reading(7200)
    assert ask(tmp_path, job.model(), messages=long).text == "Fine."
    job.server.script = reading(2050)
    assert ask(tmp_path, job.model(), messages=[{"role": "user", "content": f"a{' ' * 40}\n" * 1000}]).text


def test_a_judge_that_needs_sampling_gets_no_temperature_of_ours(sdk_job):
    result = sdk_job.run(2, judge=sdk_job.model("gemini-3.5-flash"))
    assert not any("temperature" in call.body for call in sdk_job.server.calls)
    assert set(result.judgments["dropped"]) == {"temperature"}
    result = sdk_job.run(2, judge=sdk_job.model("gemini-3.5-flash", temperature=0.2))
    assert sdk_job.server.calls[-1].body["temperature"] == 0.2
    assert not result.judgments["dropped"].any()


def test_an_address_keeps_its_query(sdk_job, tmp_path, monkeypatch):
    address = f"{sdk_job.server.url}/?api-version=2024-10-21"
    monkeypatch.setenv("AZURE_API_KEY", "0123456789abcdef")
    for name in ("openai/m", "azure/m"):
        ask(
            tmp_path,
            {"name": name, "api_base": address.replace("/v1/", "/v1/" if name == "openai/m" else "")},
        )
        assert sdk_job.server.calls[-1].request.path_qs.endswith("/chat/completions?api-version=2024-10-21")
    with pytest.raises(pl.PromptlabError, match="openai/MODEL"):
        ask(tmp_path, {"name": "hosted_vllm/m", "api_base": address})


def test_a_self_hosted_server_is_reached_through_the_environments_proxy(sdk_job, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", sdk_job.server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    address = sdk_job.server.url.replace("/v1", "/behind")
    ask(tmp_path, sdk_job.model(api_base=address))
    assert sdk_job.server.calls[0].request.raw_path == f"{address}/chat/completions"


def test_litellm_fetches_nothing_of_its_own():
    senders.import_litellm()
    assert sys.modules["litellm.litellm_core_utils.offline_mode"].is_offline_mode()


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("vertex_ai/m", "google.auth", "google-auth"),
        ("bedrock/m", "boto3", "boto3"),
        ("azure/m", "azure.identity", "azure-identity"),
    ],
)
def test_a_login_that_lacks_its_package_is_named_before_any_call(monkeypatch, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "0123456789abcdef")
    with pytest.raises(pl.PromptlabError, match=f"pip install {package}"):
        senders.prepare(Model(name=name))


def test_a_missing_login_stops_the_run():
    wrapped = RuntimeError("APIConnectionError")
    wrapped.__context__ = pytest.importorskip("botocore.exceptions").NoCredentialsError()
    found = read_exception(wrapped, Request(Model(name="bedrock/m"), HI))
    assert isinstance(found, pl.PromptlabError) and "aws sso login" in str(found)


def recommended():
    pages = ["README.md", "docs/*.md", "notebooks/*.ipynb", "data/*/*.yaml", "promptlab/**/*.py"]
    texts = [path.read_text() for pattern in pages for path in ROOT.glob(pattern)]
    return sorted(
        set(re.findall(r"\b(?:openai/gpt|anthropic/claude|gemini/gemini)-[\w.-]*\w", "\n".join(texts)))
    )


def test_the_models_that_we_name_are_current_at_the_release():
    models = [Model(name=name) for name in recommended()]
    assert HOSTED_MODEL in recommended()
    assert [model.name for model in models if not budget.listed(model)] == []
    assert budget.retiring(models, RELEASE_DATE) == []


def test_the_recommended_judge_takes_our_settings(sdk_job):
    result = sdk_job.run(judge={"name": HOSTED_MODEL.removeprefix("openai/"), "api_base": sdk_job.server.url})
    assert_clean(result)
    assert not result.judgments["dropped"].any()


def test_the_plan_names_a_model_that_is_going(sdk_job, monkeypatch):
    def notes(days):
        end = time.strftime("%Y-%m-%d", time.localtime(time.time() + days * 86400))
        monkeypatch.setitem(budget._price_list(), "openai/going", {"deprecation_date": end})
        return " ".join(pl.plan(sdk_job.write(2, judge="openai/going")).notes)

    sdk_job.server.script = fair
    assert "openai/going is retired on" in notes(10)
    assert "openai/going was retired on" in notes(-10)
    assert "retired" not in notes(200)
