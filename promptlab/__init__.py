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

if TYPE_CHECKING:
    from promptlab.cases.loading import load_cases as load_cases
    from promptlab.errors import PromptlabError as PromptlabError
    from promptlab.inputs.dimensions import Dimension as Dimension
    from promptlab.inputs.experiment import Experiment as Experiment
    from promptlab.inputs.library import save_dimensions as save_dimensions
    from promptlab.inputs.library import saved_dimensions as saved_dimensions
    from promptlab.run.history import history as history
    from promptlab.widgets.workbench import Workbench as Workbench
    from promptlab.workflows.analysis import analyze as analyze
    from promptlab.workflows.blame import blame as blame
    from promptlab.workflows.comparing import choose_graders as choose_graders
    from promptlab.workflows.comparing import compare as compare
    from promptlab.workflows.comparing import diff_prompts as diff_prompts
    from promptlab.workflows.comparing import plan as plan
    from promptlab.workflows.comparing import suggest_dimensions as suggest_dimensions
    from promptlab.workflows.comparison import Comparison as Comparison
    from promptlab.workflows.explaining import explain as explain
    from promptlab.workflows.gating import accept as accept
    from promptlab.workflows.gating import gate as gate
    from promptlab.workflows.generating import generate_cases as generate_cases
    from promptlab.workflows.improving import improve as improve
    from promptlab.workflows.regression import RegressionRun as RegressionRun
    from promptlab.workflows.runs import go_back as go_back
    from promptlab.workflows.runs import load_run as load_run
    from promptlab.workflows.runs import promote as promote
    from promptlab.workflows.scoring import plan_score as plan_score
    from promptlab.workflows.scoring import score as score
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
