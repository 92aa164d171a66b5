"""Find out whether a prompt change is really better."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts without pandas.
_HOMES = {
    "errors": ["PromptlabError"],
    "inputs.cases": ["load_cases"],
    "inputs.dimensions": ["Dimension"],
    "inputs.experiment": ["Experiment"],
    "widgets.workbench": ["Workbench"],
    "workflows.analysis": ["analyze"],
    "workflows.blaming": ["blame"],
    "workflows.comparing": ["choose_graders", "compare", "diff_prompts", "plan", "suggest_dimensions"],
    "workflows.gating": ["accept", "gate"],
    "workflows.runs": ["history", "load_run"],
}
__all__ = [
    "Dimension", "Experiment", "PromptlabError", "Workbench", "accept", "analyze", "blame", "choose_graders",
    "compare", "diff_prompts", "gate", "history", "load_cases", "load_run", "plan", "suggest_dimensions",
]  # fmt: skip

if TYPE_CHECKING:
    from promptlab.errors import PromptlabError
    from promptlab.inputs.cases import load_cases
    from promptlab.inputs.dimensions import Dimension
    from promptlab.inputs.experiment import Experiment
    from promptlab.widgets.workbench import Workbench
    from promptlab.workflows.analysis import analyze
    from promptlab.workflows.blaming import blame
    from promptlab.workflows.comparing import choose_graders, compare, diff_prompts, plan, suggest_dimensions
    from promptlab.workflows.gating import accept, gate
    from promptlab.workflows.runs import history, load_run


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
