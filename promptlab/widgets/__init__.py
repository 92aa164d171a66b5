"""Notebook widgets: thin fronts that edit the experiment file and show results."""

from promptlab.widgets.gate_review import GateReview
from promptlab.widgets.labeller import Labeller
from promptlab.widgets.project import NewExperiment
from promptlab.widgets.state import unattended
from promptlab.widgets.workbench import Explorer, Workbench

__all__ = ["Explorer", "GateReview", "Labeller", "NewExperiment", "Workbench", "unattended"]
