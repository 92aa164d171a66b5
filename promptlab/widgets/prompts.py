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
from promptlab.widgets.bench import Bench, BenchPanel
from promptlab.widgets.parts import Field, View, row, text_box, visible
from promptlab.workflows.runs import keep_draft

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".xlsx", ".parquet")
_ROLES = ("input", "reference", "context")
_AUTOMATIC = "(automatic)"
_ALONE = "Paste the prompt that you use today. With none, the candidate is scored alone."


def _is_experiment(path: Path) -> bool:
    return path.suffix in (".yaml", ".yml") and b"\ncandidate" in path.read_bytes()


class PromptPanel(BenchPanel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        old, new = w.Textarea(rows=8, placeholder=_ALONE), w.Textarea(rows=8)
        self.baseline = Field(self, "Baseline prompt", old, partial(self._save, BASELINE), 300, grow=True)
        self.candidate = Field(
            self, "Candidate prompt", new, lambda text: self._save(self.rival.value, text), 300, grow=True
        )
        self.rival = Field(self, "Candidate to edit", w.Dropdown(), lambda _: self.refresh())
        self.intent = self.bind(
            "intent", "What the change is meant to do", text_box("Shorter answers that stay kind."), grow=True
        )
        self.alone = self.button("Remove the baseline", self._remove_baseline)
        self.cases = Field(self, "Cases", w.Dropdown(), self._use_cases, 160, grow=True)
        self.upload = w.FileUpload(description="Upload cases", accept=",".join(_TABLES))
        self.upload.observe(lambda _: self.attempt_to(self._uploaded), "value")
        self.roles = {
            role: Field(self, f"{role.capitalize()} column", w.Dropdown(), partial(self._pick, role), 160)
            for role in _ROLES
        }
        ways = w.Dropdown(options=["", "drop", "keep"])
        self.system = self.bind("case_system", "The cases' own system messages", ways)
        self._diff, self._about_cases = View(), View()
        self.lay_out(
            self.rival,
            row(self.baseline, self.candidate),
            row(self.intent, self.alone),
            self._diff,
            row(self.cases, self.upload, *self.roles.values()),
            self._about_cases,
            self.system,
        )

    @property
    def _chats(self) -> bool:
        rubric = self.bench.rubric
        return rubric is not None and any(isinstance(given, list) for given in rubric.setup.frame["input"])

    def refresh(self) -> None:
        experiment = self.bench.experiment
        self.rival.relist(list(experiment.contenders))
        visible(self.rival, len(experiment.contenders) > 1)
        visible(self.alone, experiment.baseline)
        visible(self._diff, experiment.baseline and self.bench.rubric)
        self._list_cases(experiment)
        visible(self.system, experiment.case_system or self._chats)
        self._about_cases.show(*self.bench.trouble)
        for side, field in ((BASELINE, self.baseline), (self.rival.value, self.candidate)):
            source = experiment.sources.get(side)
            prompt = experiment.draft(side)
            field.widget.disabled = prompt is None or bool(source and source.git)
            field.mirror(f"The answers come from the {source}." if prompt is None else prompt)
        if rubric := self.bench.rubric:
            roles = roles_text(rubric.setup.frame.provenance.roles)
            self._about_cases.show(
                Text(f"{count(len(rubric.setup.frame), 'case')}: {roles}.", "quiet"),
                *(Text(n, "warning") for n in rubric.setup.notes),
            )
            self._diff.show(*rubric.diff(self.rival.value).blocks(full=False))

    def _list_cases(self, experiment: Experiment) -> None:
        others = {self.bench.path.name, experiment.labels_path.name, f"{self.bench.stem.name}.csv"}
        tables = [path for path in sorted(experiment.folder.iterdir()) if path.suffix.lower() in _TABLES]
        found = [path.name for path in tables if path.name not in others and not _is_experiment(path)]
        self.cases.mirror(str(experiment.cases), list(dict.fromkeys([*found, str(experiment.cases)])))
        columns: list[str] = []
        if rubric := self.bench.rubric:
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

    def _save(self, side: str, text: str) -> None:
        field = self.baseline if side == BASELINE else self.candidate
        with self.bench.lock:
            if Experiment.load(self.bench.path).draft(side) != field.known:
                self.bench.reload()
                raise PromptlabError(
                    "This prompt was changed elsewhere. Here is that version: make your edit again."
                )
            set_prompt(self.bench.path, side, text)
            field.known = text
            if rubric := self.bench.rubric:
                texts = {"baseline": self.baseline.value, "candidate": self.candidate.value}
                if not (self.baseline.widget.disabled or self.candidate.widget.disabled):
                    self._diff.show(*replace(rubric.diff(self.rival.value), **texts).blocks(full=False))
        self.bench.reload_soon()

    def _remove_baseline(self) -> None:
        keep_draft(Experiment.load(self.bench.path), BASELINE)
        self.bench.edit(baseline=None)

    def _use_cases(self, name: str) -> None:
        """The choices of columns stay, as far as this sheet has those columns."""
        experiment = Experiment.load(self.bench.path)
        table = read_table(experiment.folder / name)
        kept = {role: c for role, c in experiment.columns.items() if not c or find_column(table, c)}
        self.bench.edit(cases=name, columns=kept or None)

    def _pick(self, role: str, column: str) -> None:
        columns = {**self.bench.experiment.columns, role: column}
        self.bench.edit(columns={key: value for key, value in columns.items() if value != _AUTOMATIC} or None)

    def _uploaded(self) -> None:
        if not self.upload.value:
            return
        (file,) = self.upload.value
        self.upload.value = ()
        path = self.bench.experiment.folder / Path(file["name"]).name
        content = bytes(file["content"])
        if path.exists() and path.read_bytes() != content:
            path = path.with_stem(f"{path.stem}-{digest(content.hex(), 6)}")
        write_atomically(path, content)
        self._use_cases(path.name)
