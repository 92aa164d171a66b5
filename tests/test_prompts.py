"""Templates, diffs, and what is suggested for a change."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import promptlab as pl
from promptlab.inputs.prompts import Template, case_list
from promptlab.suggest.diff import split_edits, word_diff

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def messages(prompt, **case):
    cases = pl.load_cases([case])
    sent = Template(prompt, cases, "the prompt").messages(case_list(cases)[0])
    return [(message["role"], message["content"]) for message in sent]


@pytest.mark.parametrize(
    "prompt", ['Reply as {"a": {"b": 1}}.', '{{"a": 1}} and {x} and {{}}', "{% if x %}$x \\1 %s\n\n"]
)
def test_other_braces_are_sent_unchanged(prompt):
    assert messages(prompt, input="Hi") == [("system", prompt), ("user", "Hi")]


def test_a_prompt_that_places_the_input_is_the_user_message():
    assert messages("Q: {{ question }} ({{Plan}})", question="Hi", plan="007") == [("user", "Q: Hi (007)")]
    assert messages("Q: {{input}}", question="Hi") == [("user", "Q: Hi")]
    assert messages("", input="Hi") == [("user", "Hi")]


@seeded
@given(st.lists(st.sampled_from(["{{b}}", "{{input}}", "\\1", "}}"]) | st.text(max_size=3)).map("".join))
def test_a_value_is_placed_as_it_is(value):
    assert messages("<{{a}}|{{b}}>", input="Hi", a=value, b="B")[0] == ("system", f"<{value}|B>")


def test_a_placeholder_that_a_case_does_not_fill_is_an_error():
    cases = pl.load_cases([{"input": "a", "plan": "pro"}, {"input": "b"}])
    with pytest.raises(pl.PromptlabError, match=r'item 2: no "plan" field, which the prompt needs\. Add it'):
        Template("{{plan}}", cases, "the prompt")
    with pytest.raises(pl.PromptlabError, match=r'no "tier" column.*"plan"'):
        Template("{{tier}}", cases, "the prompt")


WORDS = st.sampled_from(
    ["Be kind. ", "Be brief.", "\n", " ", "请简短。", "e.g. 1. ", "\r\n", "\u2028", "word"]
)
TEXTS = st.lists(WORDS | st.text(max_size=3), max_size=12).map("".join)


@seeded
@given(TEXTS, TEXTS)
def test_the_spans_of_a_diff_rebuild_both_texts(old, new):
    spans = word_diff(old, new)
    assert "".join(text for kind, text in spans if kind != "added") == old
    assert "".join(text for kind, text in spans if kind != "removed") == new


@seeded
@given(TEXTS, TEXTS)
def test_undoing_an_edit_changes_only_its_own_text(old, new):
    def letters(*texts):
        return sorted("".join("".join(texts).split()))

    edits = split_edits(old, new)
    for edit in edits:
        assert letters(edit.undone, edit.added) == letters(new, edit.removed)
    assert letters(old, *(e.added for e in edits)) == letters(new, *(e.removed for e in edits))


@seeded
@given(st.integers(0, 4), st.integers(0, 4), st.sampled_from([" ", "\n"]), st.sampled_from("+-~>"))
def test_undoing_the_only_edit_gives_the_baseline_back(at, to, gap, kind):
    old = ["Be kind.", "Cite the policy.", "Never guess!", "Is it urgent?", "Sign off."]
    new = list(old)
    new[at : at + 1] = {"+": ["Add a joke.", old[at]], "~": [f"Really: {old[at]}"]}.get(kind, [])
    if kind == ">":
        new.insert(to, old[at])
    undone = [edit.undone.split() for edit in split_edits(gap.join(old), gap.join(new))]
    assert undone == [" ".join(old).split()] * (old != new)


def test_edits_are_sentences_paired_with_their_rewordings():
    old = "You help. Always cite the policy.\n请保持礼貌。不要猜测。\n"
    new = "You help. Be brief. Never cite the policy.\n请保持礼貌。\n"
    assert [(edit.text, edit.undone) for edit in split_edits(old, new)] == [
        ("Be brief.", "You help. Never cite the policy.\n请保持礼貌。\n"),
        ("Always cite the policy. → Never cite the policy.", new.replace("Never", "Always")),
        ("(removed) 不要猜测。", new + "不要猜测。\n"),
    ]
    assert word_diff("请详细回答", "请简短回答")[1:3] == [("removed", "详细"), ("added", "简短")]


def test_a_long_prompt_that_is_wholly_reworded_is_quick():
    old, new = (
        "\n".join(f"Rule {i} is {word} for case {i}." for i in range(n))
        for word, n in (("a", 300), ("b", 310))
    )
    started = time.process_time()
    assert len(split_edits(old, new)) == 310
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("prompt", "task", "dimension"),
    [
        ("You are a support agent for Acme Bank.", "chatbot", "relevance"),
        ("You help our customers. Never give out a promo code. End with a summary.", "chatbot", "tone"),
        (
            "You are a helpful assistant. Use only the passages below, and cite them.",
            "RAG",
            "citation_accuracy",
        ),
        ("Review this pull request for bugs. Finish with a summary.", "code", "bug_detection"),
        (
            "You are a helpful assistant. Translate the customer's message into German.",
            "translation",
            "meaning",
        ),
        ("Summarize the following document for a busy executive.", "summarisation", "no_distortion"),
        ("You are an assistant with access to tools. Call one at a time.", "agent", "tool_selection"),
        ("Classify the sentiment as positive or negative.", "other", "correctness"),
        ("你是一家网店的客服，请回答顾客的问题。", "chatbot", "relevance"),
        ("请只根据检索到的资料回答问题，并注明引用。", "RAG", "citation_accuracy"),
        ("你是资深程序员，请审查下面的代码。", "code", "bug_detection"),
        ("你是一个助手。请把下面的文字翻译成英文。", "translation", "fluency"),
        ("请总结下面这篇文档的要点。", "summarisation", "completeness"),
        ("你是一个助手，可以调用工具完成任务。", "agent", "step_efficiency"),
    ],
)
def test_the_task_and_its_dimensions(prompt, task, dimension):
    diff = pl.diff_prompts(prompt, f"{prompt}\nThink first.")
    suggested = pl.suggest_dimensions(diff)
    assert (diff.task, dimension in [d.id for d in suggested]) == (task, True)
    assert 3 <= len(suggested) <= 5
    assert all(d.description and d.grader and d.why for d in suggested)


BASE = "You answer questions from the customers of a shop that sells tents, boots and maps to walkers.\n"


@pytest.mark.parametrize(
    ("old", "new", "kinds", "leading", "rule"),
    [
        ("", "Be brief.", ["shorter"], ["conciseness", "completeness", "tone"], None),
        (
            "",
            "Use at\u00a0most 1,000 words.",
            ["constraint", "shorter"],
            ["conciseness"],
            {"max_words": 1000},
        ),
        ("", "回答不超过５０字。", ["shorter"], ["conciseness"], {"max_words": 50}),
        ("Within 20 words.", "Within 90 words.", ["longer"], ["completeness"], None),
        ("Be brief.", "", ["longer"], ["completeness", "conciseness"], None),
        ("Be brief.", "Be brief and warm.", ["tone"], ["tone"], None),
        ("", "Keep each bullet within 8 words.", ["output format"], ["output_format"], None),
        ("", "Write no fewer than 50 words.", [], ["relevance"], None),
        ("", "Reply in JSON.", ["output format"], ["output_format"], {"json": True}),
        ("", "请以JSON格式回答。", ["output format"], ["output_format"], {"json": True}),
        ("", "Do not reply in JSON.", ["constraint", "output format"], ["output_format"], None),
        ("", "Example: Hello!", ["examples"], ["instruction_following", "originality"], None),
        ("", "语气要友好。", ["tone"], ["tone"], None),
    ],
)
def test_the_kind_of_change_leads_the_suggestions(old, new, kinds, leading, rule):
    suggested = pl.suggest_dimensions(BASE + old, BASE + new)
    assert pl.diff_prompts(BASE + old, BASE + new).kinds == kinds
    assert [d.id for d in suggested[: len(leading)]] == leading
    assert (suggested[0].rule and suggested[0].rule.written()) == rule


def test_suggestions_cover_every_candidate_and_stay_within_five(write_experiment):
    candidates = {"brief": {"text": BASE + "Be brief."}, "json": {"text": BASE + "Reply in JSON."}}
    cases = [{"input": "Hi", "reference": "Hello", "context": "Greet."}]
    path = write_experiment(cases, baseline={"text": BASE}, candidates=candidates, judge="openai/any")
    suggested = [d.id for d in pl.suggest_dimensions(path)]
    assert (suggested[:2], len(suggested)) == (["conciseness", "output_format"], 5)
    assert pl.suggest_dimensions(str(path), "json")[0].id == "output_format"
    assert pl.diff_prompts(str(path), "json").kinds == ["output format"]
