"""The user's code is run as it stands on disk."""

import importlib
import sys

import pytest

import promptlab as pl
from promptlab.inputs.functions import Binding, Importer, code_changed

APPS = {
    "shop_helper.py": "import shop_helper\ndef answer(q): return shop_helper.WORD",
    "shop_parts/words.py": "from shop_parts import words\ndef answer(q): return words.WORD",
    "shop_late.py": "def answer(q):\n    import shop_late\n    return shop_late.WORD",
}


@pytest.fixture(autouse=True)
def notebook(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.startswith("shop_")]:
        del sys.modules[name]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()


@pytest.mark.parametrize("helper", APPS)
@pytest.mark.parametrize("given", ["name", "object", "cell"])
def test_an_edited_helper_runs_afresh(tmp_path, helper, given):
    write(tmp_path / helper, "WORD = 'old'")
    write(tmp_path / "shop_app.py", APPS[helper])
    app = importlib.import_module("shop_app")
    assert app.answer("") == "old"
    target = {"name": "shop_app:answer", "object": app.answer, "cell": lambda q: app.answer(q)}[given]
    first = Importer(tmp_path)
    assert first.find(target, "it")("") == "old"
    assert first.code().keys() == {"shop_app.py", helper}
    assert not code_changed(tmp_path, first.code())
    write(tmp_path / helper, "WORD = 'new'")
    assert code_changed(tmp_path, first.code())
    assert Importer(tmp_path).find(target, "it")("") == "new"


def test_a_function_object_keeps_the_state_that_it_was_given(tmp_path):
    write(tmp_path / "shop_app.py", "WORD = 'old'\ndef answer(q): return WORD")
    app = importlib.import_module("shop_app")
    app.WORD = "set in a cell"
    assert Importer(tmp_path).find(app.answer, "it")("") == "set in a cell"


@pytest.mark.parametrize("place", [".venv/src", "env/lib/site-packages"])
def test_an_environment_beside_the_experiment_is_left_alone(tmp_path, monkeypatch, place):
    write(tmp_path / place / "shop_library.py", "")
    write(tmp_path / "shop_app.py", "import shop_library\ndef answer(q): return shop_library")
    monkeypatch.syspath_prepend(tmp_path / place)
    library, importer = importlib.import_module("shop_library"), Importer(tmp_path)
    assert importer.find("shop_app:answer", "it")("") is library
    assert list(importer.code()) == ["shop_app.py"]


def test_a_binding_names_the_columns_that_it_passes():
    cases = pl.load_cases([{"id": 1, "input": "Q", "plan": "gold", "town": "Ely"}])

    def columns(function, checks=False):
        return Binding(function, cases, "it", checks=checks).columns

    assert columns(lambda q, plan, other=1: 0) == ["input", "plan"]
    assert columns(lambda town: 0) == columns(lambda answer, town: 0, checks=True) == ["town"]
    assert columns(lambda case: 0) == ["input", "plan", "town"]


def test_a_function_may_be_annotated_with_a_type_that_is_not_imported():
    def answer(question: NotImported) -> str:  # noqa: F821
        return question

    cases = pl.load_cases([{"input": "Why?"}])
    assert Binding(answer, cases, "the candidate", checks=False).columns == ["input"]
