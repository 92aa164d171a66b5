"""Reading and editing the experiment file."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import promptlab as pl
from promptlab.inputs.editing import edit, set_prompt

HEAD = "cases: cases.csv\ncandidate: {text: Hi}\n"
COMMENTED = """\
# Our support bot.
cases: cases.csv  # from the help desk
baseline: {file: v1.md}
candidate: {file: v2.md}  # under test
intent: Shorter.  # why

# Pinned, so that runs compare.
model: &model
  name: openai/writer  # cheap
  temperature: 0.50
judge: *model
dimensions:
  # The one that matters.
  - {id: tone, description: 'Is kind.'}  # for Ana
  - id: short
    rule: {max_words: 60}  # the widget's size

# Per run.
max_cost: 2
"""
COMMENTS = [line[line.index("#") :] for line in COMMENTED.splitlines() if "#" in line]


@pytest.fixture
def file(tmp_path):
    def write(text=COMMENTED, encoding="utf-8"):
        (tmp_path / "e.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "e.yaml"

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: local", r'line 3, modle: unknown key\. Did you mean "model"'),
        ("Intent: Hi", r'line 3, Intent: keys are lower case\. Did you mean "intent"'),
        ("model: {Name: local}", 'keys are lower case. Write "name"'),
        ("model: {name: a, temprature: 0}", 'model.temprature: .*"temperature"'),
        ("model: {name: a, base_url: b}", '"api_base"'),
        ("model: {name: a, api_base: localhost}", "whole address"),
        ("model: {temperature: 0}", "model.name: this key is needed"),
        ("model: {name: a, temperature: 0,5}", "line 3.*a comma has split a number"),
        ("model:\n  name: a\n  temperature: 0,5", 'line 5, model.temperature: "0,5" is not a number'),
        ("max_cost: 2,50", 'max_cost: "2,50" has a comma. Write decimals with a point'),
        ("max_calls: -1", "max_calls: .*greater than or equal to 0"),
        ("repeats: true", "repeats: this should be a number"),
        ("held_back: 40", "held_back: .*less than 1"),
        ("baseline: v1.md", r"baseline: say what this is: \{file"),
        ("baseline: {file: a, text: b}", "exactly one"),
        ("candidates: {b: {text: Yo}}", "either `candidate` or `candidates`"),
        ("dimensions: {id: a}", "needs a list"),
        ("dimensions: [3]", r"dimensions\[1\]: this needs keys"),
        ("dimensions: [{id: a, description: Warm, kind and brief}]", "a comma has split a text.*quotes"),
        ("dimensions:\n- {id: a, description: b}\n- {id: c}", r"line 5, dimensions\[2\].description"),
        ("dimensions: [{id: a, description: b}, {id: a, description: c}]", '"a" is used 2 times'),
        ("dimensions: [{id: a, description: b, grader: pairwse}]", 'Did you mean "pairwise"'),
        ("dimensions: [{id: a, description: b, grader: rule}]", "say what to check"),
        ("dimensions: [{id: a, description: b, required: true}]", "pass-or-fail"),
        ("dimensions: [{id: a, grader: judge, rule: {json: true}}]", "ignores it"),
        ("dimensions: [{id: a, rule: {}}]", "set at least one"),
        ("dimensions: [{id: a, rule: {equals: 1.10}}]", "rule.equals: put it in quotes"),
        ("dimensions: [{id: a, rule: {contains: [a, 007]}}]", "rule.contains: put it in quotes"),
        ("thresholds: {min_mean: 85}", "thresholds.min_mean: .*less than or equal to 1"),
        ("shiny: 1\nversion: 2", "line 4, version: .*Upgrade promptlab"),
    ],
)
def test_a_fault_gets_its_place_and_remedy(file, text, message):
    with pytest.raises(pl.PromptlabError, match=f"e.yaml.*{message}"):
        pl.Experiment.load(file(HEAD + text))


@pytest.mark.parametrize(
    "setting",
    [
        "api_key: KEY",
        "api_key_env: KEY",
        "api_base: 'http://me:KEY@127.0.0.1/v1'",
        "extra_headers: {Authorization: KEY}",
        "extra_body: {auth: {api_key: KEY}}",
    ],
)
def test_a_key_in_the_file_is_refused_and_not_repeated(file, setting):
    with pytest.raises(pl.PromptlabError, match=r"environment variable|api_key_env") as caught:
        pl.Experiment.load(file(f"{HEAD}model: {{name: a, {setting.replace('KEY', 'open-sesame-42')}}}"))
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("model: {name: local}", "model: Local"),
        ("model: {name: openai/A, temperature: 0.5}", "model: {name: OpenAI/A, temperature: '0.5'}"),
        (
            "dimensions: [{id: a, description: b, grader: judge}]",
            "dimensions: [{id: a, description: b, grader: Judge}]",
        ),
        ("held_back: 0.4\nrepeats: 2", "held_back: Yes\nrepeats: '2'"),
        ("", "intent:\njudge:\nversion: 1"),
    ],
)
def test_other_spellings_mean_the_same(file, usual, other):
    assert (
        pl.Experiment.load(file(HEAD + other)).written() == pl.Experiment.load(file(HEAD + usual)).written()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(file, tmp_path, encoding):
    (tmp_path / "v2.md").write_bytes("请简短。\r\nBe kind.".encode(encoding))
    experiment = pl.Experiment.load(file(COMMENTED.replace("\n", "\r\n"), encoding))
    assert experiment.candidate.prompt(experiment.folder) == "请简短。\nBe kind."


def test_the_model_judges_without_the_settings_that_suit_its_answers():
    model = {"name": "azure/a", "max_tokens": 9, "api_version": "1", "base_model": "b"}
    judge = pl.Experiment(cases="c.csv", candidate={"text": "Hi"}, model=model).judge_model
    assert judge.written() == {"name": "azure/a", "api_version": "1", "base_model": "b"}


def test_mistakes_in_python_get_a_message_too():
    with pytest.raises(pl.PromptlabError, match=r"Experiment\.load"):
        pl.Experiment("experiment.yaml")
    with pytest.raises(pl.PromptlabError, match="Dimension, margin"):
        pl.Dimension(id="a", description="b", margin=10)
    with pytest.raises(pl.PromptlabError, match="not a dict"):
        pl.compare({})


def test_an_edit_changes_only_its_own_line(file):
    plain = COMMENTED.replace(" &model", "").replace("judge: *model\n", "")
    edit(path := file(plain), intent="Kinder.", max_cost=3)
    assert path.read_text().split() == plain.replace("Shorter", "Kinder").replace(": 2", ": 3").split()


def test_comments_stay_with_their_keys(file):
    path = file()
    tone, short = pl.Experiment.load(path).dimensions
    added = pl.Dimension(id="new", description="Is new.")
    experiment = edit(path, dimensions=[tone, short, added], intent=None, candidate={"text": "One\ntwo\n"})
    text = path.read_text()
    assert [comment for comment in COMMENTS if comment not in text] == ["# why"]
    assert "\n\n# Per run.\nmax_cost" in text
    assert "\n\n# Pinned, so that runs compare.\nmodel" in text
    assert pl.Experiment.load(path).written() == experiment.written()
    edit(path, dimensions=[added, tone])
    assert "'Is kind.'}  # for Ana\n\n# Per run." in path.read_text()


def test_editing_one_of_two_aliases_leaves_the_other(file):
    edit(path := file(), judge={"name": "openai/judge"})
    assert pl.Experiment.load(path).model.written() == {"name": "openai/writer", "temperature": 0.5}


@pytest.mark.parametrize("change", [{"repeats": 0}, {"candidate": None}, {"candidate": {"function": len}}])
def test_an_invalid_edit_writes_nothing(file, change):
    with pytest.raises(pl.PromptlabError):
        edit(path := file(), **change)
    assert path.read_text() == COMMENTED


PIECES = [
    "\n",
    " ",
    "# a",
    "model:",
    "{{x}}",
    ": ",
    "'",
    '"',
    "no",
    "1.0",
    "2024-01-01",
    "好",
    "\t",
    "---",
    "|+",
    "=",
]
AWKWARD = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=6).map("".join)


@settings(
    derandomize=True, deadline=None, database=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
@given(AWKWARD, AWKWARD)
def test_any_text_survives_editing(file, first, second):
    path = file()
    edit(
        path, intent=first, candidate={"text": first}, dimensions=[{"id": "tone", "description": f"a{first}"}]
    )
    edit(path, instructions=second, intent=second)
    found = pl.Experiment.load(path)
    assert (found.candidate.text, found.dimensions[0].description) == (first, f"a{first}")
    assert (found.intent, found.instructions) == (second, second)
    assert "# Pinned, so that runs compare.\nmodel" in path.read_text()


def test_a_prompt_is_saved_where_its_side_keeps_it(file, tmp_path):
    set_prompt(path := file(), "candidate", "New.")
    assert ((tmp_path / "v2.md").read_text(), path.read_text()) == ("New.", COMMENTED)
    edit(path, baseline={"file": f"../{tmp_path.name}/v2.md"})
    assert set_prompt(path, "candidate", "Newer.").candidate.text == "Newer."
    assert (tmp_path / "v2.md").read_text() == "New."
