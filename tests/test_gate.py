"""The gate from end to end, on a scripted model and judge."""

import asyncio
import json
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest
from scripted import completion, failure
from test_pairwise import read_rows, run_cli  # noqa: F401

from promptlab import Experiment, PromptlabError, accept, gate, history, load_run

N = 20


def verdict(score):
    return {"similarity_score": score, "justification": "Why.", "drift_flag": False, "drift_reason": None}


class World:
    """A writer and a judge whose replies a test can change. Both are keyed by the question's number."""

    def __init__(self, server, write_experiment):
        self.server, self._write, self.answers, self.verdicts = server, write_experiment, {}, {}
        server.script = self._reply
        self.configure()

    def configure(self, cases=N, **keys):
        models = {"model": self.server.model("writer"), "judge": self.server.model("judge")}
        self.path = self._write(cases, **{"candidate": {"text": "Answer."}, **models, **keys})

    def run(self, **options):
        self.server.calls.clear()
        return gate(self.path, progress=False, **options)

    def with_baseline(self):
        accept(self.path, self.run())
        return self

    def calls(self, model):
        return [call for call in self.server.calls if call.model == model]

    def _reply(self, call):
        number = int(call.user.split("Question ")[1].split()[0])
        if call.model == "writer":
            reply = self.answers.get(number, f"Fact {number}")
        else:
            reply = self.verdicts.get(number, verdict(0.0 if "Wrong" in call.user else 1.0))
        return reply(call) if callable(reply) else reply


@pytest.fixture
def world(server, write_experiment, monkeypatch):
    monkeypatch.setattr("promptlab.models.limits.BACKOFF", 0.001)
    return World(server, write_experiment)


def refuse(call):
    return failure(400, "The prompt is longer than the context length.")


def test_answers_are_fresh_on_every_run_so_a_changed_model_blocks(world):
    first = world.run()
    assert (first.decision, first.ks) == ("PASS", None)
    assert "only the mean is checked" in repr(first)
    accept(world.path, first)
    assert world.run().decision == "PASS"
    assert (len(world.calls("writer")), len(world.calls("judge"))) == (N, 0)
    world.answers = dict.fromkeys(range(8), "Wrong")
    assert world.run().decision == "BLOCK"
    assert (len(world.calls("writer")), len(world.calls("judge"))) == (N, 8)


def test_an_interrupted_run_keeps_its_answers_once(world):
    world.configure(max_calls=N + 5)
    with pytest.raises(PromptlabError, match="max_calls"):
        world.run()
    paid = {model: len(world.calls(model)) for model in ("writer", "judge")}
    world.configure()
    resumed = world.run()
    assert {model: N - len(world.calls(model)) for model in paid} == paid
    assert f"{paid['writer']} answers come from a run that was interrupted" in repr(resumed)
    assert world.run().about.notes == []
    assert len(world.calls("writer")) == N


@pytest.mark.parametrize(("since", "decision", "asked"), [("Fact", "PASS", 10), ("Wrong", "BLOCK", 10 + N)])
def test_a_run_that_goes_on_later_is_not_decided_by_an_earlier_system(world, since, decision, asked):
    world.configure(max_calls=N + 5)
    with pytest.raises(PromptlabError, match="max_calls"):
        world.run()
    unanswered = N - len(world.calls("writer"))
    with closing(sqlite3.connect(world.path.with_name(".promptlab") / "cache.sqlite")) as cache, cache:
        cache.execute("UPDATE notes SET time = time - 3600")
    world.answers = {number: f"{since} {number}" for number in range(N)}
    world.configure()
    assert world.run().decision == decision
    assert len(world.calls("writer")) == unanswered + asked


def test_code_sets_the_flag_and_a_new_threshold_costs_no_judging(world):
    own = {"text": "[QUESTION] | [REFERENCE_ANSWER] | [NEW_ANSWER] | [ACCEPTABLE_VARIANCE]"}
    world.configure(judge_prompt=own)
    world.answers, world.verdicts = (
        {3: "[QUESTION]"},
        {3: verdict(0.85), 4: verdict(1) | {"drift_flag": True}},
    )
    run = world.run()
    assert any(
        call.quoted("new_answer") == "[QUESTION]" and "| 0.8\n" in call.user for call in world.calls("judge")
    )
    assert not run.pairs["drift_flag"].any()
    assert run.with_thresholds(acceptable_variance=0.9, max_flagged=0).decision == "REVIEW"
    world.configure(judge_prompt=own, thresholds={"acceptable_variance": 0.9})
    flagged = [pair for pair in world.run().to_dict()["pairs"] if pair["drift_flag"]]
    assert [(pair["id"], pair["drift_reason"]) for pair in flagged] == [("c3", "Why.")]
    assert world.calls("judge") == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"judge_prompt": {"text": "[QUESTION] [NEW_ANSWER]"}}, "REFERENCE_ANSWER"),
        ({"judge_prompt": {"column": "input"}}, "judge_prompt takes"),
        ({"judge_prompt": {"text": "x"}, "judge": "local"}, "takes no judge_prompt"),
        ({"baseline_run": "absent.jsonl"}, "--no-baseline"),
        ({"baseline_run": "cases.jsonl"}, "not part of a run"),
        ({"cases": [{"input": "Question 1"}]}, "no reference"),
    ],
)
def test_bad_settings_cost_no_calls(world, keys, message):
    world.configure(**keys)
    with pytest.raises(PromptlabError, match=message):
        world.run()
    assert world.server.calls == []


def test_an_invalid_reply_is_logged_and_asked_once_more(world, tmp_path):
    world.verdicts = {
        0: verdict(85),
        1: lambda call: verdict(1) if "exactly one JSON" in call.user else "Fine.",
    }
    run = world.run()
    assert len(world.calls("judge")) == N + 2
    unscored, retried = run.to_dict()["pairs"][:2]
    assert (unscored["similarity_score"], unscored["drift_flag"], retried["similarity_score"]) == (
        None,
        None,
        1,
    )
    assert (run.decision, run.mean, run.figures()["n_missing"]) == ("PASS", 1, 1)
    logged = [row["reply"] for row in read_rows(tmp_path / ".promptlab" / "invalid-replies.jsonl")]
    assert sorted(logged) == ["Fine.", *[json.dumps(verdict(85))] * 2]


def test_a_passing_fault_gets_three_retries(world):
    replies = iter([failure(503), failure(503), failure(503), verdict(0.9)])
    world.verdicts = {0: lambda call: next(replies)}
    assert world.run().scores["c0"] == 0.9


def test_pairs_are_scored_at_once_and_an_attempt_has_a_deadline(world, monkeypatch):
    monkeypatch.setattr("promptlab.graders.questions.GATE_TIMEOUT", 0.5)
    asked, retried = [], asyncio.Event()

    async def hang_at_first(call):
        asked.append(call.quoted("question"))
        if len(asked) > 2:
            retried.set()
        await retried.wait()
        return verdict(1)

    world.verdicts = dict.fromkeys([0, 1], hang_at_first)
    assert world.run().scores.count() == N
    assert sorted(asked[:2]) == ["Question 0", "Question 1"]
    assert retried.is_set()


def test_the_judge_sees_every_reference(world):
    world.configure([{"input": "Question 1", "reference": ["Paris", "Lutetia"]}])
    assert world.run().decision == "COULD_NOT_EVALUATE"
    (call,) = world.calls("judge")
    assert "\nParis\n" in call.user
    assert "\nLutetia\n" in call.user


def test_unanswered_questions_must_also_pass_as_zeros(world):
    world.with_baseline().answers = {7: refuse, 2: "Near"}
    world.verdicts = {2: verdict(0.82)}
    run = world.run()
    assert (run.decision, run.figures()["n_missing"]) == ("REVIEW", 1)
    assert "1 unscored counted as zeros" in run.reasons[0]
    assert run.queue["id"].tolist() == ["c7", "c2"]
    accept(world.path, run)
    assert world.run().decision == "PASS"


def test_repeats_are_averaged_and_a_failed_one_is_queued(world):
    world.verdicts = dict.fromkeys(range(N), verdict(0.95))
    accept(world.path, world.run())
    world.configure(repeats=3, baseline_run="baseline.jsonl")
    assert world.run().ks == 0
    replies = iter([refuse(None), "Fact 5", "Fact 5"])
    world.answers = {5: lambda call: next(replies)}
    run = world.run()
    assert (run.decision, run.figures()["n"]) == ("REVIEW", N)
    assert run.queue[["id", "status"]].to_numpy().tolist() == [["c5", "unanswered"]]
    assert "context length" in repr(run)


def test_the_queue_has_the_biggest_drop_first(world):
    world.verdicts = {1: verdict(0.3)}
    world.with_baseline().answers = dict.fromkeys([1, 2, 3, 4], "Other")
    world.verdicts = {1: verdict(0.2), 2: verdict(0.82), 3: verdict(0.5), 4: verdict(0.85)}
    queue = world.run().queue
    assert queue[["id", "status"]].to_numpy().tolist() == [
        ["c3", "drifted"],
        ["c2", "borderline"],
        ["c1", "drifted"],
    ]
    assert queue.iloc[0][["baseline_answer", "answer", "references"]].tolist() == [
        "Fact 3",
        "Other",
        ["Fact 3"],
    ]


def test_only_accept_replaces_the_baseline(world, tmp_path):
    baseline = world.with_baseline().path.with_name("baseline.jsonl")
    kept = baseline.read_bytes()
    world.answers = {0: "Wrong"}
    run = world.run()
    with pytest.raises(PromptlabError, match="no run replaces"):
        world.run(save=baseline)
    assert (run.decision, baseline.read_bytes()) == ("REVIEW", kept)
    accept(world.path, run.with_thresholds(max_std_increase=1), "The reference is out of date.")
    for saved in (load_run(baseline), load_run(run.path)):
        assert (saved.accepted["note"], saved.accepted["decision"]) == (
            "The reference is out of date.",
            "REVIEW",
        )
    assert load_run(run.path).decision == "REVIEW"
    assert Experiment.load(world.path).baseline_run.name == "baseline.jsonl"
    assert world.run().decision == "PASS"


def test_accept_refuses_a_broken_run_and_another_gates_file(world):
    run = world.with_baseline().run()
    world.configure(name="other.yaml")
    with pytest.raises(PromptlabError, match="another gate's baseline"):
        accept(world.path, run)
    world.answers = dict.fromkeys(range(5), refuse)
    with pytest.raises(PromptlabError, match="cannot be a baseline"):
        accept(world.path, world.run())


@pytest.mark.parametrize("change", ["name", "prompt", "version"])
def test_another_judges_baseline_is_not_compared(world, change):
    world.with_baseline()
    keys = {
        "name": {"judge": world.server.model("other")},
        "prompt": {"judge_prompt": {"text": "[QUESTION] [REFERENCE_ANSWER] [NEW_ANSWER]"}},
    }
    world.configure(baseline_run="baseline.jsonl", **keys.get(change, {}))
    if change == "version":
        world.answers = {0: "Reworded"}
        world.verdicts = {0: lambda call: completion(json.dumps(verdict(1)), "judge-2")}
    run = world.run()
    assert (run.exit_code, run.ks) == (1, None)
    assert "Another judge" in run.reasons[0]
    accept(world.path, run)
    assert world.run().decision == "PASS"


def test_an_id_that_names_a_new_question_is_not_paired(world):
    world.with_baseline()
    cases = [{"id": f"c{i}", "input": f"Question {i + (i > 8) * N}", "reference": "Fact"} for i in range(N)]
    world.configure(cases, baseline_run="baseline.jsonl")
    run = world.run()
    assert run.exit_code == 1
    assert "shares only 9" in run.reasons[0]


def test_every_run_leaves_a_record_that_decides_the_same(world, tmp_path):
    world.with_baseline().answers = {0: "Wrong", 1: refuse}
    run = world.run(save=tmp_path / "run.jsonl")
    header, *rows = read_rows(tmp_path / "run.jsonl")
    about = header["about"]
    assert run.path.read_bytes() == (tmp_path / "run.jsonl").read_bytes()
    assert (about["models"]["candidate"]["name"], about["judge"]["name"]) == ("openai/writer", "openai/judge")
    assert about["prompt_hashes"]["candidate"] and about["time"] and header["settings"]["judge_prompt_hash"]
    assert [row["scores"]["value"] for row in rows if "scores" in row][:N] == [0, None] + [1] * (N - 2)
    assert load_run(run.path).to_dict() == run.to_dict()
    assert len(history(world.path).attempts) == 2


@pytest.mark.parametrize(
    ("wrong", "outage", "decision", "code"),
    [
        (0, False, "PASS", 0),
        (5, True, "COULD_NOT_EVALUATE", 1),
        (8, False, "BLOCK", 2),
        (1, False, "REVIEW", 3),
    ],
)
def test_exit_codes_json_and_junit(world, run_cli, tmp_path, wrong, outage, decision, code):  # noqa: F811
    assert run_cli("gate", world.path, "--save", tmp_path / "first.jsonl")[0] == 0
    assert run_cli("accept", world.path, tmp_path / "first.jsonl", "--note", "First.")[0] == 0
    world.answers = dict.fromkeys(range(wrong), "Wrong <b>")
    world.verdicts = dict.fromkeys(range(N * outage), lambda call: failure(500))
    found, out, _ = run_cli("gate", world.path, "--json", "--junit", tmp_path / "gate.xml")
    printed = json.loads(out)
    assert (found, printed["decision"]) == (code, decision)
    assert printed.keys() >= {"n", "n_missing", "mean", "median", "std", "ks", "reasons"}
    assert printed["pairs"][0].keys() >= {"id", *verdict(1)}
    suite = ElementTree.parse(tmp_path / "gate.xml").find("testsuite")
    assert (suite.get("errors") != "0", suite.get("failures") != "0") == (code == 1, code > 1)


def test_a_judge_that_is_down_throughout_exits_1(world, run_cli, tmp_path):  # noqa: F811
    world.verdicts = dict.fromkeys(range(N), lambda call: failure(500))
    code, out, _ = run_cli("gate", world.path, "--json", "--markdown", tmp_path / "gate.md")
    assert (code, json.loads(out)["mean"]) == (1, None)
    assert "20 pairs" in (tmp_path / "gate.md").read_text()


@pytest.mark.models
def test_the_keyless_judge_passes_paraphrases_and_blocks_changed_facts(write_experiment):
    cases = [
        {
            "input": f"How long does plan {days} take?",
            "reference": f"It takes {days} days.",
            "reworded": f"That plan takes {days} days in all.",
            "changed": f"It takes {days + 20} days.",
        }
        for days in range(2, 12)
    ]
    path = write_experiment(cases, candidate={"column": "reworded"}, judge={"name": "local"})
    first = gate(path, progress=False)
    second = gate(
        Experiment.load(path).replace(candidate={"column": "changed"}), baseline=first, progress=False
    )
    assert (first.decision, second.decision) == ("PASS", "BLOCK")
    assert second.pairs["drift_flag"].all()


@pytest.mark.models
@pytest.mark.parametrize(
    ("addition", "decision"), [("A $50 fee applies.", "REVIEW"), ("Thanks for asking!", "PASS")]
)
def test_the_keyless_judge_sends_an_added_claim_to_review(write_experiment, addition, decision):
    facts = {f"How long is plan {days}?": f"It takes {days} days." for days in range(2, 12)}
    cases = [{"input": asked, "reference": fact, "old": fact, "new": fact} for asked, fact in facts.items()]
    cases[3]["new"] += f" {addition}"
    experiment = Experiment.load(
        write_experiment(cases, candidate={"column": "old"}, judge={"name": "local"})
    )
    first = gate(experiment, progress=False)
    second = gate(experiment.replace(candidate={"column": "new"}), baseline=first, progress=False)
    assert second.decision == load_run(second.path).decision == decision
    assert second.queue["status"].tolist() == (["added"] if decision == "REVIEW" else [])


def test_an_accepted_baseline_that_the_file_does_not_name_stops_the_run(world):
    world.with_baseline().configure()
    with pytest.raises(PromptlabError, match=r"baseline_run: baseline\.jsonl"):
        world.run()
    assert not world.server.calls
    assert world.run(baseline=False).decision == "PASS"
