"""The rule grader, and how the user's functions get their arguments."""

import numpy as np
import pytest
from test_compare import compare, stored_answers

import promptlab as pl
from promptlab.graders.rules import RuleGrader
from promptlab.inputs.functions import Binding, Importer
from promptlab.inputs.prompts import case_list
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
