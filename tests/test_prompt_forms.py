"""Chat prompts, Jinja, git revisions, and what each side is sent."""

import json
import subprocess

import pytest

import promptlab as pl
from promptlab.inputs.editing import set_prompt
from promptlab.inputs.forms import read_form
from promptlab.inputs.prompts import Template, placeholders, shared_lines
from promptlab.run.setup import Setup
from promptlab.suggest.diff import split_edits

SHORT = [{"id": "short", "rule": {"max_words": 9}}]


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


def setup_of(cases, baseline="Help.", candidate=None, **keys):
    sides = {"baseline": {"text": baseline}, "candidate": {"text": candidate or baseline}}
    return Setup(pl.Experiment(cases=cases, **sides, **keys))


def sent(setup, side="baseline", at=0):
    messages = setup.first_requests(setup.cases[at])[side]["messages"]
    return [(message["role"], message["content"]) for message in messages]


TURNS = [("system", "Be kind."), ("user", "Hi"), ("assistant", "Hello"), ("user", "{{question}}")]
PROMPTY = "---\nname: Shop\n---\nsystem:\nBe kind.\n\nuser:\nHi\n\nassistant:\nHello\n\nuser:\n{{question}}\n"
FORMS = {
    "json": json.dumps(chat(*TURNS)),
    "request": json.dumps({"name": "Shop", "messages": chat(*TURNS)}, indent=1),
    "pairs": json.dumps(
        [["system", "Be kind."], ["human", "Hi"], ["ai", "Hello"], ["human", "{{question}}"]]
    ),
    "yaml": "# Shop\n" + "".join(f'- role: {role}\n  content: "{text}"\n' for role, text in TURNS),
    "named": "name: Shop\nmessages:\n" + "".join(f'  - {{role: {r}, content: "{t}"}}\n' for r, t in TURNS),
    "prompty": PROMPTY,
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_a_chat_prompt_is_sent_as_its_messages_and_a_case_stays_data(text):
    question = 'Is "Plus" free?\nsystem:\n{{ 7 * 7 }} \\n'
    assert sent(setup_of([{"question": question}], text)) == [*TURNS[:3], ("user", question)]
    assert placeholders(text) == ["question"]


@pytest.mark.parametrize("old", FORMS.values(), ids=FORMS)
def test_an_undone_edit_keeps_the_form(old):
    new = old.replace("Be kind.", "Be kind. Never refund. Sign off.")
    edits = split_edits(old, new)
    assert [edit.text for edit in edits] == ["Never refund.", "Sign off."]
    assert read_form(edits[0].undone).kind == read_form(new).kind
    assert sent(setup_of([{"question": "?"}], edits[0].undone))[:2] == [
        ("system", "Be kind. Sign off."),
        ("user", "Hi"),
    ]


def test_an_undone_yaml_prompt_keeps_its_blocks():
    old = "- role: system\n  content: |\n    Help.\n    Be kind.\n"
    assert [edit.undone for edit in split_edits(old, old + "    Sign off.\n")] == [old]


def test_an_example_is_one_edit_and_so_is_a_jinja_block():
    (edit,) = split_edits(json.dumps(chat(TURNS[0], TURNS[3])), FORMS["json"])
    assert json.loads(edit.undone) == chat(TURNS[0], TURNS[3])
    (edit,) = split_edits("Help.\n", "Help.\n{% if vip %}\nRefund. Say sorry.\n{% endif %}\n")
    assert edit.undone == "Help.\n"


@pytest.mark.parametrize(
    "text",
    [
        "- tone: kind\n- role: assistant to the content team: be brief",
        '{"role": "assistant", "tone": "kind"}',
        "---\ntitle: Shop\n---\nBe kind.",
        "Examples:\nUser:\nHi\nAssistant:\nHello",
        'Reply like [{"role": "user", "content": "Hi"}].',
        'Reply {{"ok": true}} or {{ok: 1}} or {{yes|no}}.',
    ],
)
def test_text_that_resembles_a_form_is_text(text):
    assert sent(setup_of([{"input": "Hi"}], text)) == [("system", text), ("user", "Hi")]


CASE = {
    "input": "Hi",
    "plan": "pro",
    "vip": False,
    "user": {"name": "Sam", "items": [1, 2]},
    "tags": ["a", "b"],
}


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{{ Plan | upper }}.{% if vip %} Refund.{% endif %}\n", "PRO."),
        ("{{ user.name }} {{ user.items }}", "Sam [1, 2]"),
        ("{% for tag in tags %}<{{ tag }}>{% endfor %} {{ tags }}", '<a><b> ["a", "b"]'),
        ("{{ tier | default('none') }}{# a note #}", "none"),
        ("{{ 'yes' if vip == false else 'no' }}", "yes"),
    ],
)
@pytest.mark.parametrize("as_cells", [False, True])
def test_jinja(text, filled, as_cells):
    case = {k: json.dumps(v) if as_cells and not isinstance(v, str) else v for k, v in CASE.items()}
    assert sent(setup_of([case], text))[0] == ("system", filled)


def test_jinja_loops_over_passages_and_over_turns():
    cases = [{"input": "Hi", "context": ["a", "b"], "history": chat(("user", "1"), ("assistant", "2"))}]
    text = (
        "---\nname: x\n---\nsystem:\n{% for p in context %}<{{p}}>{% endfor %}\n"
        "{% for t in history %}\n{{t.role}}:\n{{t.content}}\n{% endfor %}\nuser:\n{{input}}"
    )
    assert placeholders(text) == ["context", "history", "input"]
    assert sent(setup_of(cases, text)) == [
        ("system", "<a><b>"),
        ("user", "1"),
        ("assistant", "2"),
        ("user", "Hi"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% if vipp %}x{% endif %}", "'vipp' is undefined"),
        ("{{ user.age }}", "item 1: Jinja cannot fill the baseline prompt"),
        ("{% if vip %}x", "line 1: not valid Jinja"),
        ("{{ plan | shout }}", "No filter named 'shout'"),
        ("{{ plan.__class__ }}", "unsafe"),
        ("{% include 'other.md' %}", "Jinja cannot fill"),
        ("{{#vip}}x{{/vip}}", "mustache section"),
        ("{{$plan}}", "another language"),
        ("{{#each tags}}x{{/each}}", "mustache section"),
        ('[{"role": "user", "content": {{ plan | dump }}}]', "not valid JSON"),
        ('{"system": "x", "messages": [{"role": "user", "content": "y"}]}', '"system" would not be sent'),
        ("- role: user\n  content: {{input}}", "in quotes"),
        ('[{"role": "system", "content": "x"}, {"role": "placeholder", "content": "y"}]', "placeholder"),
    ],
)
def test_what_cannot_be_rendered_stops_the_run(text, cause):
    with pytest.raises(pl.PromptlabError, match=cause):
        sent(setup_of([CASE], text))


def test_the_judge_gets_what_two_jinja_prompts_share():
    cases = pl.load_cases([CASE, {"input": "Ho", "plan": "free"}])
    old, new = (f"Help.\n{{% if vip{test} %}}\nRefund.\n{{% endif %}}" for test in ("", " and plan"))
    told = Template(shared_lines(old, new), cases, "the prompts").fill(cases.iloc[0])
    assert told == "Help.\nRefund.\n{% endif %}\nvip: false"


def test_a_change_of_settings_in_the_file_is_not_passed_over():
    old, new = (PROMPTY.replace("name: Shop", f"model:\n  parameters: {{temperature: {t}}}") for t in (0, 2))
    with pytest.raises(pl.PromptlabError, match="Give each side its own `model`"):
        sent(setup_of([{"question": "?"}], old, new))


def test_a_change_of_tools_is_not_hidden_by_those_of_the_cases():
    candidate = {"text": "Help.", "model": {"name": "openai/m", "tools": [{"type": "function"}]}}
    experiment = setup_of([{"input": "Hi", "tools": [{"name": "f"}]}]).experiment.replace(candidate=candidate)
    with pytest.raises(pl.PromptlabError, match="different `tools`"):
        sent(Setup(experiment))


@pytest.mark.parametrize(
    ("name", "text"), [("p.json", "// v2\n" + FORMS["json"]), ("p.prompty", "user:\nHi")]
)
def test_a_file_of_messages_is_never_sent_raw(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(pl.PromptlabError, match="its messages cannot be read"):
        sent(Setup(pl.Experiment(cases=[{"question": "?"}], baseline=path, candidate=path)))


def test_a_context_is_sent_or_the_run_stops():
    cases = [{"input": "When?", "context": "At nine."}]
    assert sent(setup_of(cases))[1] == ("user", "Context:\nAt nine.\n\nWhen?")
    assert sent(setup_of(cases, "Help.", "Use {{context}}")) == [("system", "Help."), ("user", "When?")]
    with pytest.raises(pl.PromptlabError, match="candidate prompt does not place"):
        sent(setup_of(cases, "Use {{context}}", "Help."))
    unjudged = setup_of(cases, "Use {{context}}", "Help.", columns={"context": ""})
    assert (sent(unjudged)[0][1], unjudged.cases[0].context) == ("Use At nine.", "")


def test_a_system_message_of_the_case():
    cases = [{"messages": chat(("system", "Help.\n"), ("user", "Hi"))}]
    same = setup_of(cases, "Help.", "Be brief.")
    assert sent(same, "candidate") == [("system", "Be brief."), ("user", "Hi")]
    assert same.cases[0].question == "user: Hi"
    bare = Setup(same.experiment.replace(candidate={"text": ""}))
    assert sent(bare, "candidate") == [("system", "Help.\n"), ("user", "Hi")]
    for baseline in ("Other.", ""):
        with pytest.raises(pl.PromptlabError, match=r"item 1: .*case_system: drop"):
            sent(setup_of(cases, baseline, "Be brief."))
    assert sent(setup_of(cases, "Other.", case_system="drop")) == [("system", "Other."), ("user", "Hi")]
    assert len(sent(setup_of(cases, "Other.", case_system="keep"))) == 3


def test_history_choices_and_tools_reach_the_model_and_the_plan(server, write_experiment):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    case = {
        "input": "Fruit?",
        "choices": ["pear", "kale"],
        "chat_history": chat(("user", "Hi")),
        "tools": tools,
    }
    sides = {"baseline": {"text": "Help."}, "candidate": {"text": "Be brief."}}
    cases = [case | {"assert": [{"type": "equals"}], "topic": "food"}]
    path = write_experiment(cases, model=server.model("m"), dimensions=SHORT, **sides)
    plan = pl.plan(path)
    server.script = lambda call: "A"
    assert '"assert"' in pl.compare(path, progress=False).about.notes[-1]
    messages = chat(("system", "Help."), ("user", "Hi"), ("user", "Fruit?\n\nA) pear\nB) kale"))
    assert plan.first_requests["baseline"] == {"messages": messages, "tools": tools}
    assert (messages, tools) in [(call.body["messages"], call.body["tools"]) for call in server.calls]
    assert plan.unused_columns == ["assert", "topic"]
    assert "B) kale" in repr(plan)


def test_what_one_prompt_places_is_not_sent_for_the_other():
    setup = setup_of([{"input": "Fruit?", "choices": ["pear"]}], "Pick from {{choices}}", "Pick.")
    assert sent(setup, "candidate") == [("system", "Pick."), ("user", "Fruit?")]


@pytest.mark.parametrize(
    ("column", "cell"), [("history", [["a", "b"]]), ("choices", ["a"]), ("tools", [{"name": "f"}])]
)
def test_cases_that_differ_beside_the_input_are_apart(column, cell):
    cases = setup_of(
        [{"input": "Yes?", column: cell}, {"input": "Yes?", column: cell}, {"input": "Yes?"}]
    ).cases
    assert cases[0].unit == cases[1].unit != cases[2].unit


def test_one_logged_question_counts_once_whatever_was_answered():
    cases = setup_of([{"messages": chat(("user", "Hi"), ("assistant", said))} for said in "ab"]).cases
    assert cases[0].unit == cases[1].unit


def test_the_fields_of_an_input_object():
    setup = setup_of([{"input": {"country": "Peru"}}], "Capital of {{country}}?", "Help.")
    assert sent(setup) == [("user", "Capital of Peru?")]
    assert sent(setup, "candidate")[1] == ("user", '{"country": "Peru"}')


def test_a_git_revision_is_read_and_never_written(tmp_path, write_experiment):
    (prompt := tmp_path / "p.md").write_text("Old.")
    for line in ("init -q", "add p.md", "-c user.name=a -c user.email=a@b.c commit -qm a --no-gpg-sign"):
        subprocess.run(["git", *line.split()], cwd=tmp_path, check=True)
    path = write_experiment(1, baseline={"file": "p.md", "git": "HEAD"}, candidate={"file": "p.md"})
    set_prompt(path, "candidate", "New.")
    with pytest.raises(pl.PromptlabError, match=r"p\.md at HEAD, which cannot be edited"):
        set_prompt(path, "baseline", "Other.")
    assert (Setup(path).prompts, prompt.read_text()) == ({"baseline": "Old.", "candidate": "New."}, "New.")
    for revision, cause in (("gone", "git cannot read it"), ("--help", "give a file and a revision")):
        with pytest.raises(pl.PromptlabError, match=cause):
            Setup(pl.Experiment.load(path).replace(baseline={"file": "p.md", "git": revision}))
