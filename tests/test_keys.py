"""A key goes to the server that it is meant for, and nowhere else."""

import logging
import traceback

import pytest
from calling import ask, fair, judging
from scripted import failure

import promptlab as pl
from promptlab import redaction
from promptlab.inputs.settings import Model
from promptlab.models import senders

pytest_plugins = ["calling_fixtures"]
pytestmark = pytest.mark.usefixtures("quick")
OPENAI_KEY, OWN_KEY = "sk-proj-0penAI0123456789abcdef", "own/Zx81+0123456789abcdef"


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI_KEY)
    monkeypatch.setenv("GATEWAY_PASS", OWN_KEY)


# Each of these sends only to the api_base that it is given.
PREFIXES = ["openai/", "hosted_vllm/", "lm_studio/", "llamafile/", "custom_openai/", "sambanova/", ""]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_another_server_never_gets_the_openai_key(server, tmp_path, keys, prefix):
    server.script = fair
    ask(tmp_path, {"name": f"{prefix}gpt-4o", "api_base": server.url})
    assert OPENAI_KEY not in str([(call.headers, call.body) for call in server.calls])
    assert len(server.calls) == 1


@pytest.mark.parametrize("provider", ["groq", "deepinfra", "cerebras", "nebius", "mistral"])
def test_another_provider_never_gets_the_openai_key(server, tmp_path, keys, monkeypatch, provider):
    server.script, model = fair, {"name": f"{provider}/m", "api_base": server.url}
    with pytest.raises(pl.PromptlabError, match=f"{provider.upper()}_API_KEY"):
        ask(tmp_path, model)
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", OWN_KEY)
    ask(tmp_path, model)
    assert [call.headers["authorization"] for call in server.calls] == [f"Bearer {OWN_KEY}"]


def test_a_self_hosted_server_gets_nothing_from_the_openai_account(sdk_job, tmp_path, keys, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    ask(tmp_path, sdk_job.model())
    ask(tmp_path, sdk_job.model("n", api_key_env="GATEWAY_PASS"))
    assert "private" not in str([call.headers for call in sdk_job.server.calls])
    assert [call.headers.get("authorization") for call in sdk_job.server.calls] == [None, f"Bearer {OWN_KEY}"]


def test_openai_itself_gets_the_openai_key(server, tmp_path, keys, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.script = fair
    assert ask(tmp_path, {"name": "openai/gpt-4o-2024-08-06"}).cost == pytest.approx(0.00045)
    assert [call.headers["authorization"] for call in server.calls] == [f"Bearer {OPENAI_KEY}"]


def test_each_model_gets_only_its_own_key(job, keys):
    job.run(judge=job.model("judge", api_key_env="GATEWAY_PASS"))
    assert all((OWN_KEY in str(call.headers)) == judging(call) for call in job.server.calls)


def test_a_named_key_that_is_missing_costs_no_calls(job):
    with pytest.raises(pl.PromptlabError, match="NOT_THERE, which is not set"):
        job.run(judge=job.model("judge", api_key_env="NOT_THERE"))
    assert job.server.calls == []


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("value", [None, "", " "])
def test_a_providers_key_that_is_missing_costs_no_calls(sdk_job, monkeypatch, provider, value):
    monkeypatch.setenv(f"{provider.upper()}_API_BASE", sdk_job.server.url)
    if value is not None:
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", value)
    with pytest.raises(pl.PromptlabError, match=f"Set {provider.upper()}_API_KEY"):
        sdk_job.run(judge={"name": f"{provider}/judge"})
    assert sdk_job.server.calls == []


def test_a_missing_key_is_found_for_a_provider_that_litellm_does_not_check(keys):
    with pytest.raises(pl.PromptlabError, match="Set SAMBANOVA_API_KEY"):
        senders.prepare(Model(name="sambanova/m"))


def test_an_unknown_provider_costs_no_calls(sdk_job):
    with pytest.raises(pl.PromptlabError, match="No provider is known"):
        sdk_job.run(judge={"name": "opnai/judge", "api_base": sdk_job.server.url})
    assert sdk_job.server.calls == []


def test_a_cached_run_needs_no_key(job, keys, monkeypatch):
    model = job.model(api_key_env="GATEWAY_PASS")
    job.run(model=model)
    monkeypatch.delenv("GATEWAY_PASS")
    assert job.run(model=model).about.spend["calls"] == 0


def blabbing(call):
    """Quotes keys in errors, answers, reasons and invalid replies."""
    said = f"{call.headers['authorization']} and {OPENAI_KEY}"
    if call.user in ("Question 0", "Question 1"):
        return failure(400 if call.user == "Question 0" else 500, f"Bad: {said}")
    if not judging(call):
        return f"{fair(call)} {said}"
    return said if "Question 2" in call.user else fair(call) | {"reason": said}


def test_no_file_report_or_log_holds_a_key(job, keys, tmp_path, caplog, capfd):
    job.server.script = blabbing
    with caplog.at_level(logging.DEBUG):
        result = job.run(model=job.model(api_key_env="GATEWAY_PASS"))
    for kind in ("html", "markdown", "csv", "comparisons"):
        getattr(result, f"to_{kind}")(tmp_path / f"report.{kind}")
    written = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    shown = [repr(result), str(result.to_dict()), result.outputs.to_csv(), result.judgments.to_csv()]
    sent = [str(call.body) for call in job.server.calls]
    everything = "".join([*written, *shown, *sent, caplog.text, *capfd.readouterr()])
    assert redaction.MASK in everything
    assert OWN_KEY not in everything and OPENAI_KEY not in everything


@pytest.mark.parametrize("key", [OWN_KEY, "hunter2", "correcthorse", "first-line\nsecond-line"])
def test_a_traceback_holds_no_key(job, monkeypatch, key):
    monkeypatch.setenv("GATEWAY_PASS", key)
    job.server.script = lambda call: failure(401, f"{key} is wrong")
    with pytest.raises(pl.PromptlabError, match="GATEWAY_PASS") as caught:
        job.run(model=job.model(api_key_env="GATEWAY_PASS"))
    assert key.split()[-1] not in "".join(traceback.format_exception(caught.value))


def test_the_command_line_shows_no_key(sdk_job, keys, command):
    sdk_job.server.script = lambda call: failure(401, f"{OWN_KEY} is not sk-unseen0123456789.")
    shown = command("compare", sdk_job.write(model=sdk_job.model(api_key_env="GATEWAY_PASS")))
    assert shown.returncode == 1
    assert f"{redaction.MASK} is not {redaction.MASK}" in shown.stderr
    assert "Traceback" not in shown.stderr


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("MY_API_KEY", "my-test-key", True),
        ("HF_TOKEN", "hf_abcdefgh", True),
        ("SERVICE_KEY", "a1b2c3d4e5", True),
        ("K8S_SECRET_NAME", "billing-service", False),
        ("API_KEY_FILE", "/run/secrets/key", False),
        ("SECRET_PATH", "/run/secrets/key", False),
        ("SORT_KEY", "created_at", False),
        ("DB_PASSWORD", "password", False),
        ("MAX_TOKEN", "10000000", False),
    ],
)
def test_secrets_are_hidden_in_answers_and_plain_words_are_not(monkeypatch, name, value, hidden):
    monkeypatch.setenv(name, value)
    assert redaction.redact(f"It is {value}.") == f"It is {redaction.MASK if hidden else value}."
