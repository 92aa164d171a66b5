"""Leaving the example for an experiment of one's own."""

from pathlib import Path
from urllib.parse import quote

import ipywidgets as w

from promptlab import PromptlabError
from promptlab.report.page import Text
from promptlab.widgets.parts import Panel, View, captioned, row
from promptlab.workflows.starter import FIRST_NOTEBOOK, OWN, new_experiment


class NewExperiment(Panel):
    """The new folder has its own notebooks, so nothing needs remembering across a restart."""

    def __init__(self) -> None:
        super().__init__()
        self.name = w.Text(OWN)
        self.start = self.button("Start my own experiment", self._start, primary=True)
        self._done = View()
        self.lay_out(row(captioned("Its folder", self.name, "0 1 240px"), self.start), self._done)

    def _start(self) -> None:
        self._done.show()
        name = self.name.value.strip()
        if not name or name.startswith(".") or Path(name).name != name:
            raise PromptlabError("Its folder: give a plain name, such as refunds.")
        if not (Path(name, FIRST_NOTEBOOK).exists() and Path(name, "experiment.yaml").exists()):
            new_experiment(Path(name))
        self._done.show(Text(f"The folder {name}, beside this notebook, has its own notebooks and files."))
        self._done.link(f"Open {FIRST_NOTEBOOK}", href=f"{quote(name)}/{FIRST_NOTEBOOK}", target="_blank")
