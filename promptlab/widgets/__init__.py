"""Notebook widgets: thin fronts that edit the experiment file and show results."""

from promptlab.widgets.gate_review import GateReview
from promptlab.widgets.labeller import Labeller
from promptlab.widgets.verdicts import Explorer
from promptlab.widgets.workbench import NewExperiment, Workbench, unattended

__all__ = ["Explorer", "GateReview", "Labeller", "NewExperiment", "Workbench", "unattended"]
