"""Find out whether a prompt change is really better."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names are imported on first use, so that the command line starts without pandas.
_HOMES = {
    "errors": ["PromptlabError"],
    "cases.loading": ["load_cases"],
    "inputs.dimensions": ["Dimension"],
    "inputs.experiment": ["Experiment"],
    "inputs.library": ["save_dimensions", "saved_dimensions"],
    "workflows.comparison": ["Comparison"],
    "workflows.regression": ["RegressionRun"],
    "widgets.workbench": ["Workbench"],
    "workflows.analysis": ["analyze"],
    "workflows.blame": ["blame"],
    "workflows.comparing": ["choose_graders", "compare", "diff_prompts", "plan", "suggest_dimensions"],
    "workflows.explaining": ["explain"],
    "workflows.gating": ["accept", "gate"],
    "workflows.generating": ["generate_cases"],
    "workflows.improving": ["improve"],
    "workflows.runs": ["go_back", "load_run", "promote"],
    "workflows.scoring": ["plan_score", "score"],
    "run.history": ["history"],
}
__all__ = [
    "Comparison",
    "Dimension",
    "Experiment",
    "PromptlabError",
    "RegressionRun",
    "Workbench",
    "accept",
    "analyze",
    "blame",
    "choose_graders",
    "compare",
    "diff_prompts",
    "explain",
    "gate",
    "generate_cases",
    "go_back",
    "history",
    "improve",
    "load_cases",
    "load_run",
    "plan",
    "plan_score",
    "promote",
    "save_dimensions",
    "saved_dimensions",
    "score",
    "suggest_dimensions",
]  # fmt: skip

if TYPE_CHECKING:
    from promptlab.cases.loading import load_cases
    from promptlab.errors import PromptlabError
    from promptlab.inputs.dimensions import Dimension
    from promptlab.inputs.experiment import Experiment
    from promptlab.inputs.library import save_dimensions, saved_dimensions
    from promptlab.run.history import history
    from promptlab.widgets.workbench import Workbench
    from promptlab.workflows.analysis import analyze
    from promptlab.workflows.blame import blame
    from promptlab.workflows.comparing import choose_graders, compare, diff_prompts, plan, suggest_dimensions
    from promptlab.workflows.comparison import Comparison
    from promptlab.workflows.explaining import explain
    from promptlab.workflows.gating import accept, gate
    from promptlab.workflows.generating import generate_cases
    from promptlab.workflows.improving import improve
    from promptlab.workflows.regression import RegressionRun
    from promptlab.workflows.runs import go_back, load_run, promote
    from promptlab.workflows.scoring import plan_score, score


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
