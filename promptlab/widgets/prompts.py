"""Step 1: the prompts, the cases and the intent, with a live diff."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import ipywidgets as w

from promptlab.errors import PromptlabError
from promptlab.files import digest, write_atomically
from promptlab.inputs.editing import set_prompt
from promptlab.inputs.experiment import BASELINE, Experiment
from promptlab.inputs.roles import ROLES, roles_text
from promptlab.inputs.tables import read_table
from promptlab.report.page import Text, count
from promptlab.widgets.parts import Field, Panel, View, captioned, row, text_box, visible
from promptlab.widgets.state import Bench

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".xlsx", ".parquet")
_ROLES = ("input", "reference", "context")
_AUTOMATIC = "(automatic)"


def _is_experiment(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml") and b"\ncandidate" in path.read_bytes()


class PromptPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench, self._rival = bench, next(iter(bench.experiment.rivals))
        self.baseline = Field(
            self, w.Textarea(rows=8), lambda text: self._save(BASELINE, self.baseline, text)
        )
        self.candidate = Field(
            self, w.Textarea(rows=8), lambda text: self._save(self._rival, self.candidate, text)
        )
        self.rival = Field(self, w.Dropdown(), self._pick_rival)
        self.intent = Field(
            self, text_box("Shorter answers that stay kind."), lambda text: bench.edit(intent=text or None)
        )
        self.cases = Field(self, w.Dropdown(), lambda name: bench.edit(cases=name, columns=None))
        self.roles = {role: Field(self, w.Dropdown(), partial(self._pick_column, role)) for role in _ROLES}
        self.upload = w.FileUpload(
            description="Upload cases", accept=",".join(_TABLES), layout={"width": "auto"}
        )
        self.upload.observe(self.handler(self._uploaded), "value")
        self._rivals, self._diff, self._about_cases = (
            captioned("Candidate to edit", self.rival.widget, "0 0 auto"),
            View(),
            View(),
        )
        self.lay_out(
            self._rivals,
            row(
                captioned("Baseline prompt", self.baseline.widget, "1 1 300px"),
                captioned("Candidate prompt", self.candidate.widget, "1 1 300px"),
            ),
            row(captioned("What the change is meant to do", self.intent.widget)),
            self._diff,
            row(
                captioned("Cases", self.cases.widget),
                self.upload,
                *(
                    captioned(f"{role.capitalize()} column", field.widget, "1 1 120px")
                    for role, field in self.roles.items()
                ),
            ),
            self._about_cases,
        )
        bench.follow(self, self._refresh)

    def _refresh(self) -> None:
        experiment, study = self._bench.experiment, self._bench.study
        self._rival = self._rival if self._rival in experiment.rivals else next(iter(experiment.rivals))
        self.rival.mirror(self._rival, list(experiment.rivals))
        visible(self._rivals, len(experiment.rivals) > 1)
        self.intent.mirror(experiment.intent)
        self._list_cases(experiment)
        self._about_cases.show(*self._bench.trouble())
        for side, field in ((BASELINE, self.baseline), (self._rival, self.candidate)):
            source = experiment.sources.get(side)
            prompt = experiment.draft(side)
            field.widget.disabled = prompt is None
            field.mirror(f"The answers come from the {source}." if prompt is None else prompt)
        if study:
            roles = roles_text(study.frame.attrs["roles"])
            self._about_cases.show(
                Text(f"{count(len(study.frame), 'case')}: {roles}.", "quiet"),
                *(Text(n, "warning") for n in study.notes),
            )
            self._diff.show(*study.diff(self._rival).blocks(full=False))

    def _list_cases(self, experiment: Experiment) -> None:
        others = {self._bench.path.name, experiment.labels_path.name, f"{self._bench.stem.name}.csv"}
        found = [
            p.name
            for p in sorted(experiment.folder.iterdir())
            if p.suffix.lower() in _TABLES and p.name not in others
        ]
        found = [name for name in found if not _is_experiment(experiment.folder / name)]
        self.cases.mirror(str(experiment.cases), list(dict.fromkeys([*found, str(experiment.cases)])))
        columns: list[str] = []
        # The cases may have failed to load just for want of this choice.
        with suppress(PromptlabError):
            columns = list(
                (
                    self._bench.study.frame if self._bench.study else read_table(experiment.cases_source)
                ).columns
            )
        if self._bench.study:
            taken = self._bench.study.frame.attrs["roles"].values()
            columns = [c for c in columns if c in taken or c not in ROLES]
        for role, field in self.roles.items():
            chosen = experiment.columns.get(role, _AUTOMATIC) or ""
            values = dict.fromkeys([_AUTOMATIC, "", *columns, chosen])
            field.mirror(chosen, [(value or "(none)", value) for value in values])

    def _save(self, side: str, field: Field, text: str) -> None:
        with self._bench.lock:
            if Experiment.load(self._bench.path).draft(side) != field.known:
                self._bench.reload()
                raise PromptlabError(
                    "This prompt was changed elsewhere. Here is that version: make your edit again."
                )
            set_prompt(self._bench.path, side, text)
            field.known = text
            if study := self._bench.study:
                texts = {"baseline": self.baseline.widget.value, "candidate": self.candidate.widget.value}
                if not (self.baseline.widget.disabled or self.candidate.widget.disabled):
                    self._diff.show(*replace(study.diff(self._rival), **texts).blocks(full=False))
        self._bench.reload_soon()

    def _pick_rival(self, name: str) -> None:
        self._rival = name
        self._refresh()

    def _pick_column(self, role: str, column: str) -> None:
        columns = {**self._bench.experiment.columns, role: column}
        self._bench.edit(
            columns={key: value for key, value in columns.items() if value != _AUTOMATIC} or None
        )

    def _uploaded(self) -> None:
        if not self.upload.value:
            return
        (file,), self.upload.value = self.upload.value, ()
        path, content = self._bench.experiment.folder / Path(file["name"]).name, bytes(file["content"])
        if path.exists() and path.read_bytes() != content:
            path = path.with_stem(f"{path.stem}-{digest(content.hex(), 6)}")
        write_atomically(path, content)
        self._bench.edit(cases=path.name, columns=None)
