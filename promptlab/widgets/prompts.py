"""Step 1: the prompts, the cases and the intent, with a live diff."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import ipywidgets as w

from promptlab import Experiment, PromptlabError
from promptlab.cases.roles import ROLES, roles_text
from promptlab.cases.tables import find_column, read_table
from promptlab.files import digest, write_atomically
from promptlab.inputs.editing import set_prompt
from promptlab.inputs.experiment import BASELINE
from promptlab.report.page import Text, count
from promptlab.widgets.parts import Field, Panel, View, captioned, row, text_box, visible
from promptlab.widgets.state import Bench
from promptlab.workflows.runs import keep_draft

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".xlsx", ".parquet")
_ROLES = ("input", "reference", "context")
_AUTOMATIC = "(automatic)"
_ALONE = "Paste the prompt that you use today. With none, the candidate is scored alone."


def _is_experiment(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml") and b"\ncandidate" in path.read_bytes()


class PromptPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self.baseline = Field(
            self,
            w.Textarea(rows=8, placeholder=_ALONE),
            lambda text: self._save(BASELINE, self.baseline, text),
        )
        self.candidate = Field(
            self, w.Textarea(rows=8), lambda text: self._save(self._rival, self.candidate, text)
        )
        self.rival = Field(self, w.Dropdown(), lambda _: self._refresh())
        self.intent = Field(
            self, text_box("Shorter answers that stay kind."), lambda text: bench.edit(intent=text or None)
        )
        self.cases = Field(self, w.Dropdown(), self._use_cases)
        self.roles = {role: Field(self, w.Dropdown(), partial(self._pick_column, role)) for role in _ROLES}
        self.upload = w.FileUpload(
            description="Upload cases", accept=",".join(_TABLES), layout={"width": "auto"}
        )
        self.upload.observe(self.handler(self._uploaded), "value")
        self._rivals = captioned("Candidate to edit", self.rival.widget, "0 0 auto")
        self.alone = self.button("Remove the baseline", self._remove_baseline)
        self.system = Field(
            self, w.Dropdown(options=["", "drop", "keep"]), lambda v: bench.edit(case_system=v or None)
        )
        self._system = row(captioned("The cases' own system messages", self.system.widget, "0 1 240px"))
        self._diff = View()
        self._about_cases = View()
        self.lay_out(
            self._rivals,
            row(
                captioned("Baseline prompt", self.baseline.widget, "1 1 300px"),
                captioned("Candidate prompt", self.candidate.widget, "1 1 300px"),
            ),
            row(captioned("What the change is meant to do", self.intent.widget), self.alone),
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
            self._system,
        )
        self.watch(bench, self._refresh)

    @property
    def _rival(self) -> str:
        return str(self.rival.widget.value)

    @property
    def _chats(self) -> bool:
        rubric = self._bench.rubric
        return rubric is not None and any(isinstance(given, list) for given in rubric.setup.frame["input"])

    def _refresh(self) -> None:
        experiment = self._bench.experiment
        self.rival.relist(list(experiment.contenders))
        visible(self._rivals, len(experiment.contenders) > 1)
        visible(self.alone, experiment.baseline)
        visible(self._diff, experiment.baseline and self._bench.rubric)
        self.intent.mirror(experiment.intent)
        self._list_cases(experiment)
        self.system.mirror(experiment.case_system or "")
        visible(self._system, experiment.case_system or self._chats)
        self._about_cases.show(*self._bench.trouble)
        for side, field in ((BASELINE, self.baseline), (self._rival, self.candidate)):
            source = experiment.sources.get(side)
            prompt = experiment.draft(side)
            field.widget.disabled = prompt is None or bool(source and source.git)
            field.mirror(f"The answers come from the {source}." if prompt is None else prompt)
        if rubric := self._bench.rubric:
            roles = roles_text(rubric.setup.frame.provenance.roles)
            self._about_cases.show(
                Text(f"{count(len(rubric.setup.frame), 'case')}: {roles}.", "quiet"),
                *(Text(n, "warning") for n in rubric.setup.notes),
            )
            self._diff.show(*rubric.diff(self._rival).blocks(full=False))

    def _list_cases(self, experiment: Experiment) -> None:
        others = {self._bench.path.name, experiment.labels_path.name, f"{self._bench.stem.name}.csv"}
        tables = [path for path in sorted(experiment.folder.iterdir()) if path.suffix.lower() in _TABLES]
        found = [path.name for path in tables if path.name not in others and not _is_experiment(path)]
        self.cases.mirror(str(experiment.cases), list(dict.fromkeys([*found, str(experiment.cases)])))
        columns: list[str] = []
        if rubric := self._bench.rubric:
            taken = rubric.setup.frame.provenance.roles.values()
            columns = [c for c in rubric.setup.frame.columns if c in taken or c not in ROLES]
        else:
            # The cases may have failed to load just for want of this choice.
            with suppress(PromptlabError):
                columns = list(read_table(experiment.cases_source).columns)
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
            if rubric := self._bench.rubric:
                texts = {"baseline": self.baseline.widget.value, "candidate": self.candidate.widget.value}
                if not (self.baseline.widget.disabled or self.candidate.widget.disabled):
                    self._diff.show(*replace(rubric.diff(self._rival), **texts).blocks(full=False))
        self._bench.reload_soon()

    def _remove_baseline(self) -> None:
        keep_draft(Experiment.load(self._bench.path), BASELINE)
        self._bench.edit(baseline=None)

    def _use_cases(self, name: str) -> None:
        """The choices of columns stay, as far as this sheet has those columns."""
        experiment = Experiment.load(self._bench.path)
        table = read_table(experiment.folder / name)
        kept = {role: c for role, c in experiment.columns.items() if not c or find_column(table, c)}
        self._bench.edit(cases=name, columns=kept or None)

    def _pick_column(self, role: str, column: str) -> None:
        columns = {**self._bench.experiment.columns, role: column}
        self._bench.edit(
            columns={key: value for key, value in columns.items() if value != _AUTOMATIC} or None
        )

    def _uploaded(self) -> None:
        if not self.upload.value:
            return
        (file,) = self.upload.value
        self.upload.value = ()
        path = self._bench.experiment.folder / Path(file["name"]).name
        content = bytes(file["content"])
        if path.exists() and path.read_bytes() != content:
            path = path.with_stem(f"{path.stem}-{digest(content.hex(), 6)}")
        write_atomically(path, content)
        self._use_cases(path.name)
