"""The rule grader, and how the user's functions get their arguments."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
from test_compare import compare, stored_answers

import promptlab as pl
from promptlab.graders.base import Output
from promptlab.graders.rules import RuleGrader
from promptlab.inputs.functions import Binding, Importer
from promptlab.inputs.prompts import case_list
from promptlab.inputs.settings import Model
from promptlab.models import loop
from promptlab.models.request import CallError

CASES = pl.load_cases(
    [{"question": "Where?", "references": ["Paris", "Lutèce"], "price": "$5.00", "ban": ""}]
)
SCHEMA = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}


@pytest.fixture
def check(tmp_path):
    def apply(rule, answer):
        built = RuleGrader(pl.Dimension(id="d", rule=rule), CASES, Importer(tmp_path), tmp_path)
        return loop.run(built.check(case_list(CASES)[0], answer))

    return apply


@pytest.mark.parametrize(
    ("rule", "passing", "failing", "why"),
    [
        ({"max_words": 2}, "- Don't panic!", "one two three", "3 words"),
        ({"max_words": 4}, "你好，世界。", "你好，新世界。", "5 words"),
        ({"max_words": 3}, "ขอบคุณครับ", "วันนี้อากาศดีมากเราไปเดินเล่นกัน", "words"),
        ({"max_words": 0}, "", "a", "1 word"),
        ({"max_chars": 2}, "はい", "いいえ", "3 characters"),
        ({"contains": ["sorry", "{{price}}"]}, "SORRY: $5.00", "Sorry.", '"$5.00"'),
        ({"contains": "{{reference}}"}, "In Lute\u0300ce.", "In Rome.", '"Paris"'),
        ({"not_contains": ["promise", "{{ban}}"]}, "No.", "I Promise.", '"promise"'),
        ({"equals": "{{reference}}"}, " Lutèce\n", "paris", '"Paris"'),
        ({"regex": r"^\d{2} at {{price}}$"}, "12 at $5.00", "12 at $5x00", "does not match"),
        ({"json": True}, '{"a": [1]}', '```json\n{"a": 1}\n```', "not valid JSON"),
        ({"json": True}, "null", '{"a": NaN}', "NaN"),
        ({"json": False}, "Hello", "{}", "It is JSON"),
        ({"json_schema": SCHEMA}, '{"a": 1}', '{"a": "1"}', "$.a"),
        ({"max_words": 1, "contains": "a"}, "a", "b c", 'limit is 1. It lacks "a"'),
        ({"function": lambda answer, price: (price in answer, "Priced.")}, "$5.00", "free", "Priced."),
        ({"function": lambda answer: np.bool_(answer)}, "a", "", "returned False"),
    ],
)
def test_each_rule(check, rule, passing, failing, why):
    assert check(rule, passing)[0] == 1
    score, reason = check(rule, failing)
    assert (score, why in reason) == (0, True)


def grade(rule, cell, answer, model=None):
    """The score of an answer or an Output, on a case whose column x holds the cell."""
    cases = pl.load_cases([{"input": "Q", "x": cell}])
    grader = RuleGrader(pl.Dimension(id="d", rule=rule), cases, Importer(Path()), Path(), model)
    output = answer if isinstance(answer, Output) else Output("c", "candidate", 0, answer)
    return loop.run(grader.grade(None, case_list(cases)[0], [output]))[0]


FIND, PAY = {"name": "find", "arguments": {"id": 7}}, {"name": "pay", "arguments": {}}


@pytest.mark.parametrize(
    ("condition", "cell", "passing", "failing"),
    [
        (
            "contains",
            "5",
            ["It is 5.", "$5.00", "3-5", "[4,5]", "5kg"],
            ["25", "5.5", "0.5", "5,000", "-5", "It is .5"],
        ),
        ("contains", 1250, ["$1,250"], ["11,250", "1250.5"]),
        ("contains", "30 days", ["30\u00a0days", "３０ days"], ["130 days"]),
        ("contains", ["refund", "week"], ["A refund in a week."], ["A refund."]),
        ("contains", "['a b', 'c']", ["c, a b"], ["a b"]),
        ("contains", "[1]", ["See [1]."], ["1 day"]),
        ("not_contains", ["can't", "promise"], ["No."], ["I can’t.", "I promise."]),
        ("not_contains", "’", ["can't"], ["can’t"]),
        ("not_contains", [], ["[]"], []),
        ("equals", {"a": 1, "b": [2.5]}, ['{"b":[2.50],"a":1}'], ['{"a": true, "b": [2.5]}', '{"a": 1}']),
        ("equals", 19.9, ["19.90"], ["19.91"]),
        ("equals", 42.0, ["42"], ["042"]),
        ("equals", "1.10", ["1.10"], ["1.1"]),
        ("equals", 'Say "hi"', ["Say “hi”"], ["say hi"]),
        ("equals", "", [" "], ["null"]),
        (
            "label",
            "Late fee",
            [' "late  FEE". ', "**Late fee.**", "“late fee”"],
            ["Not late fee", "late", ""],
        ),
        ("label", 1.0, ["1"], ["10", "-1"]),
        ("label", "A*", ["a*"], ["A"]),
        (
            "number",
            1250,
            ["2 make $1,250.00.", "1.250,00 €", "1 250", "1.25 thousand", "1.25e3", "1250 m²"],
            ["1,250 or 3", "-$1,250", "1.250", "none"],
        ),
        ("number", "4 - 4.75 = -0.75", ["−.75", "-3/4", r"-\frac{3}{4}", "-0,750"], ["0.75", "1-0.75"]),
        ("number", 3, ["1,2,3", "3 tonnes of CO2"], ["v1.2.3", "2/3"]),
        (
            "fields",
            {"a": {"b": 19.9}, "c": None},
            ['See [1]: {"a": {"b": 19.9}}', '```json\n{"z": 1, "a": {"b": 19.90}}\n```'],
            [
                '{"a": {"b": "19.9"}}',
                '{"a": {"b": 19.9}, "c": 0}',
                '[{"a": {"b": 19.9}}]',
                '{"a": {"b": NaN}}',
                "No",
            ],
        ),
        (
            "tool_calls",
            [FIND, PAY],
            [json.dumps({"tool_calls": [PAY, FIND]}), json.dumps([FIND, PAY])],
            [
                json.dumps([FIND]),
                json.dumps([FIND, PAY, PAY]),
                json.dumps([FIND | {"arguments": {"id": 8}}, PAY]),
            ],
        ),
        ("tool_calls", [], ["Hello."], [json.dumps(PAY)]),
    ],
)
def test_an_answer_is_read_as_a_person_would(condition, cell, passing, failing):
    found = {answer: grade({condition: "{{x}}"}, cell, answer).value for answer in passing + failing}
    assert found == dict.fromkeys(passing, 1) | dict.fromkeys(failing, 0)


def test_the_tolerance_includes_its_edge():
    rule = {"number": "{{x}}", "tolerance": 0.01}
    assert [grade(rule, 1, answer).value for answer in ("1.01", "1.011")] == [1, 0]


@pytest.mark.parametrize(
    ("condition", "cell"),
    [
        ("contains", " "),
        ("regex", ""),
        ("label", ""),
        ("number", "many"),
        ("fields", {}),
        ("tool_calls", ["a"]),
    ],
)
def test_a_case_that_expects_nothing_usable_stops_the_run(condition, cell):
    with pytest.raises(pl.PromptlabError, match=r"1: the rule of dimension .* needs a"):
        grade({condition: "{{x}}"}, cell, "a")


def test_calls_are_read_from_all_the_messages_and_writing_one_down_is_no_call():
    def made(*calls):
        sent = [{"id": "1", "function": c | {"arguments": json.dumps(c["arguments"])}} for c in calls]
        messages = [{"role": "assistant", "tool_calls": [call]} for call in sent]
        output = Output("c", "v", 0, json.dumps([FIND, PAY]), messages=[*messages, {"role": "assistant"}])
        return grade({"tool_calls": [FIND, PAY]}, "", output, Model(name="m", tools=[{}])).value

    assert (made(PAY, FIND), made(PAY), made()) == (1, 0, 0)


def test_limits_hold_for_every_turn_and_the_rest_for_the_last():
    class Talk(Output):
        turns = ("I promise a refund.", "Done.")

    rules = [{"not_contains": "promise"}, {"max_words": 2}, {"contains": "refund"}, {"equals": "Done."}]
    assert [grade(rule, "", Talk("c", "v", 0, "Done.")).value for rule in rules] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("schema", "passing", "failing"),
    [
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}, {"a": 1}, {}),
        ({"type": "function", "function": {"name": "n", "parameters": SCHEMA}}, {"a": 1}, {}),
        ({"name": "n", "input_schema": SCHEMA}, {"a": 1}, {}),
        ({"required": ["a"]}, {"a": 1}, "a"),
        ({"format": "date-time"}, "2024-02-29T10:00:00Z", "tomorrow"),
        ({"patternProperties": {"^a": {"const": 1}}, "additionalProperties": False}, {"ab": 1}, {"ab": 2}),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"a.": 1}, {"b": 1}),
    ],
)
def test_a_schema_checks_what_its_author_meant(schema, passing, failing):
    assert [grade({"json_schema": schema}, "", json.dumps(v)).value for v in (passing, failing)] == [1, 0]


def test_every_rule_has_a_time_limit(monkeypatch):
    monkeypatch.setattr("promptlab.graders.rules._MATCHING_SECONDS", 0.05)
    slow, text = r"^(a|aa)+$", "a" * 80 + "!"
    rules = [
        ({"regex": slow}, text),
        ({"json_schema": {"items": {"pattern": slow}}}, json.dumps([text])),
        (
            {"json_schema": {"additionalProperties": False, "patternProperties": {slow: {}}}},
            json.dumps({text: 1}),
        ),
        (
            {"json_schema": {"items": {"anyOf": [{"$ref": "#"}] * 2}, "type": "array"}},
            "[" * 40 + "1" + "]" * 40,
        ),
    ]
    assert all("timed out" in grade(rule, "", answer).error for rule, answer in rules)
    stuck = grade({"function": lambda answer: asyncio.sleep(60)}, "", "a", Model(name="m", timeout=0.05))
    assert "did not return within 0.05 s" in stuck.error


def test_a_schema_in_a_file_and_an_async_function(check, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "array"}')
    (tmp_path / "checks.py").write_text("async def half(answer, case): return len(case['question']) / 12")
    rule = {"json_schema": "schema.json", "function": "checks.py:half"}
    assert (check(rule, "[]")[0], check(rule, "{}")[0]) == (0.5, 0)


@pytest.mark.parametrize("value", [None, "yes", 85, float("nan"), {"pass": True}])
def test_a_functions_result_is_never_guessed(check, value):
    with pytest.raises(CallError, match="Return True, False or a number"):
        check({"function": lambda answer: value}, "a")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"regex": "("}, "regex is not valid"),
        ({"json_schema": {"type": "thing"}}, "json_schema is not valid"),
        ({"json_schema": {"type": "object", "requried": ["a"]}}, 'did you mean "required"'),
        ({"json_schema": {"format": "datetime"}}, 'did you mean "date-time"'),
        ({"json_schema": {"city": "string"}}, "checks nothing"),
        ({"label": "a", "number": "1"}, "its own dimension"),
        ({"equals": "1", "tolerance": 1}, "only `number`"),
        ({"json_schema": "absent.json"}, "no such file"),
        ({"contains": "{{colour}}"}, 'no "colour" column'),
        ({"function": "json:lods"}, 'Did you mean "loads"'),
        ({"function": "json"}, '"module:name"'),
        ({"function": lambda: True}, "takes no arguments"),
        ({"function": lambda answer, colour: True}, 'parameter "colour"'),
        ({"function": lambda case, answer=None: True}, r"\(answer, case\)"),
    ],
)
def test_a_faulty_rule_is_refused_when_it_is_built(check, rule, message):
    with pytest.raises(pl.PromptlabError, match=message):
        check(rule, "")


def test_parameters_are_filled_by_name():
    cases = pl.load_cases([{"messages": '[{"role": "user", "content": "Hi"}]', "Plan Name": "pro"}])
    row, chat = case_list(cases)[0].row, [{"role": "user", "content": "Hi"}]

    def call(function):
        return Binding(function, cases, "the candidate", checks=False)(row["input"], row)

    assert call(lambda anything, other=1, **rest: (anything, other, rest)) == (chat, 1, {})
    assert call(lambda plan_name, *, messages: (plan_name, messages)) == ("pro", chat)
    assert call(lambda case: case["Plan Name"]) == "pro"
    call(lambda messages: messages.append("changed"))
    assert row["input"] == chat


def test_one_new_failure_of_a_required_rule_is_worse(write_experiment):
    keys = stored_answers(30)
    keys["cases"][7]["new"] = "good, I promise"
    dimensions = [
        {"id": "good", "rule": {"contains": "good"}},
        {"id": "safe", "rule": {"not_contains": "promise"}, "required": True},
    ]
    result = compare(write_experiment(**keys, dimensions=dimensions), stop_early=True)
    assert (result.decision, result.failures["id"].tolist()) == ("MIXED", ["c7"])
