"""The notebooks and the manual's examples, run keyless on the real local models."""

import re

import nbformat
import papermill
import pytest
from conftest import ROOT

import promptlab as pl
from promptlab.cases.yaml_file import parse_yaml
from promptlab.workflows.starter import init

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXPECTED = {
    "01_compare_prompts": "Win / tie / loss",
    "02_analyze_judgments": "conciseness",
    "03_qa_release_gate": "BLOCK",
    "04_iterate": "Unconfirmed",
    "05_check_the_judge": "Position bias",
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.models
def test_notebooks_and_examples_run_from_top_to_bottom(tmp_path, monkeypatch):
    """One test, so that they share a cache. CI also runs the notebooks at full size, from the wheel."""
    init(tmp_path)
    support = tmp_path / "data/support"
    (support / "cases.csv").write_text("".join((support / "cases.csv").read_text().splitlines(True)[:11]))
    for file in support.glob("*.yaml"):
        file.write_text(file.read_text().replace("max_tokens: 96", "max_tokens: 12"))
    monkeypatch.chdir(tmp_path)

    assert sorted(path.stem for path in (tmp_path / "notebooks").iterdir()) == list(EXPECTED)
    for name, expected in EXPECTED.items():
        done = papermill.execute_notebook(
            f"notebooks/{name}.ipynb", None, cwd="notebooks", progress_bar=False
        )
        outputs = [output for cell in done.cells for output in cell.get("outputs", [])]
        assert expected in "".join(output.get("data", {}).get("text/html", "") for output in outputs), name
        assert not [output.text for output in outputs if output.get("name") == "stderr"], name

    for page in PAGES:
        names = {"pl": pl}
        for source in blocks(page, "python"):
            code = compile(source, page.name, "exec")
            if not source.startswith("# Needs"):
                exec(code, names)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_template_is_valid_and_holds_no_output(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=lambda page: page.name)
def test_the_manuals_settings_are_valid(page):
    for source in blocks(page, "yaml"):
        keys = parse_yaml(source, page.name)
        side = {} if "candidates" in keys else {"candidate": {"text": ""}}
        assert pl.Experiment.parse({"cases": "cases.csv", **side, **keys}, page.name).contenders


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
