"""Step 2: ticking, editing, adding and removing dimensions."""

from collections.abc import Iterable
from typing import Any, get_args

import ipywidgets as w

from promptlab import Dimension, PromptlabError, save_dimensions, saved_dimensions, suggest_dimensions
from promptlab.inputs.dimensions import Measure
from promptlab.report.page import Table, Text, count
from promptlab.run.rubric import Rubric
from promptlab.suggest.dimensions import FEWEST, MOST, with_grader
from promptlab.widgets.parts import Field, Job, Panel, View, captioned, row, text_box
from promptlab.widgets.state import Bench


def current(bench: Bench) -> list[Dimension]:
    """The dimensions as the files have them now, so that an edit never undoes one made elsewhere."""
    return list(Rubric(bench.path).dimensions)


def store(bench: Bench, dimensions: Iterable[Dimension]) -> None:
    if not (entries := [dimension.written() for dimension in dimensions]):
        raise PromptlabError("Keep at least one dimension. Tick or add another first.")
    if bench.experiment.baseline is None:
        # Named in the file, the pairwise grader would keep a dimension out of a scoring.
        named = [d.id for d in bench.experiment.dimensions if d.grader == "pairwise"]
        for entry in entries:
            if entry.get("grader") == "pairwise" and entry["id"] not in named:
                del entry["grader"]
    bench.edit(dimensions=entries)


def change(bench: Bench, name: str, **changes: Any) -> None:
    store(bench, [Dimension(**d.written() | changes) if d.id == name else d for d in current(bench)])


class _Row(w.VBox):  # type: ignore[misc]
    def __init__(self, panel: "DimensionPanel", bench: Bench, name: str) -> None:
        box = w.Checkbox(indent=False, layout={"width": "22px"})
        self.ticked = Field(panel, box, lambda ticked: panel.tick(name, ticked))
        self.name = Field(panel, text_box(width="190px"), lambda text: panel.rename(name, text.strip()))
        self.description = Field(
            panel, text_box(flex="1 1 280px"), lambda text: change(bench, name, description=text)
        )
        self.name.widget.tooltip, self.description.widget.tooltip = "Its name", "A good answer…"
        self.why = View(margin="0 0 0 36px")
        remove = panel.button("Remove", lambda: panel.remove(name))
        super().__init__([row(box, self.name.widget, self.description.widget, remove, middle=True), self.why])
        self.add_class("pl-item")

    def mirror(self, dimension: Dimension, chosen: bool, obstacle: str | None) -> None:
        self.ticked.mirror(chosen)
        self.name.mirror(dimension.id)
        self.description.mirror(dimension.description)
        self.ticked.widget.disabled = bool(obstacle) and not chosen
        self.name.widget.disabled = not chosen
        self.description.widget.disabled = not chosen
        why = [Text(dimension.why or "Your own.", "quiet")]
        if obstacle and (chosen or dimension.measure):
            why.append(Text(f"It cannot be graded: {obstacle}", "warning" if chosen else "quiet"))
        elif obstacle:
            why.append(Text("It needs another judge: see step 3.", "quiet"))
        self.why.show(*why)


class DimensionPanel(Panel):
    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._bench = bench
        self.rows: dict[str, _Row] = {}
        self._offered: dict[str, Dimension] = {}
        self._unticked: dict[str, Dimension] = {}
        self._removed: set[str] = set()
        self._list = w.VBox()
        self._nudge = View()
        self.new_name = w.Text(placeholder="no_promises")
        self.new_description = w.Text(placeholder="Makes no promise outside the policy.")
        self.tailor = self.button("Tailor with the judge", lambda: self.job.start(lambda _: self._tailored()))
        self.add_button = self.button("Add", self._add)
        self.measure = w.Dropdown(options=["", *get_args(Measure)])
        self.measure.observe(self.handler(self._add_measure), "value")
        self.job = Job(self, [self.tailor])
        self.lay_out(
            self._nudge,
            self._list,
            row(
                captioned("New dimension", self.new_name, "0 1 224px"),
                captioned("A good answer…", self.new_description, "1 1 280px"),
                self.add_button,
                captioned("Or add a measure", self.measure, "0 1 130px"),
            ),
            row(
                self.tailor,
                self.button("Save these for other experiments", self._keep),
                self.job.status,
                middle=True,
            ),
        )
        self.watch(bench, self._refresh)

    def _refresh(self) -> None:
        if (rubric := self._bench.rubric) is None:
            self._nudge.show(*self._bench.trouble)
            return
        chosen = {dimension.id: dimension for dimension in rubric.dimensions}
        library = [
            d.model_copy(update={"why": "You saved it from another experiment."}) for d in saved_dimensions()
        ]
        # A suggestion that was renamed is known by its sentence.
        sentences = {dimension.description for dimension in chosen.values() if dimension.description}
        spare = {
            d.id: d
            for d in [*rubric.suggestions, *library, *self._unticked.values()]
            if d.id not in self._removed and d.description not in sentences
        }
        self._offered = {
            name: with_grader(d, rubric.setup.frame.columns) for name, d in (chosen | spare | chosen).items()
        }
        # Rows keep their place, so that none jumps from under the pointer.
        order = dict.fromkeys([*(name for name in self.rows if name in self._offered), *self._offered])
        self.rows = {name: self.rows.get(name) or _Row(self, self._bench, name) for name in order}
        for name, line in self.rows.items():
            line.mirror(self._offered[name], name in chosen, rubric.obstacle(self._offered[name]))
        self._list.children = list(self.rows.values())
        self.tailor.disabled = not rubric.setup.judge.writes or self.job.running
        self.tailor.tooltip = (
            "The local judge cannot write dimensions."
            if not rubric.setup.judge.writes
            else "One call to the judge."
        )
        self._nudge.show(_advice(len(chosen)))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        dimensions = self._bench.rubric.dimensions if self._bench.rubric else []
        table = View(
            Table(["Dimension", "A good answer…", "Why"], [[d.id, d.description, d.why] for d in dimensions])
        )
        return super()._repr_mimebundle_(**options) | {"text/html": table.value}

    def tick(self, name: str, ticked: bool) -> None:
        self._unticked[name] = self._offered[name]
        wanted = [d for d in current(self._bench) if d.id != name]
        if ticked:
            wanted.append(self._offered[name])
        try:
            store(self._bench, wanted)
        except PromptlabError:
            self.rows[name].ticked.widget.value = not ticked
            raise

    def rename(self, name: str, new: str) -> None:
        change(self._bench, name, id=new)
        self._unticked.pop(name, None)

    def _add_measure(self) -> None:
        if measure := self.measure.value:
            self.measure.value = ""
            others = [dimension for dimension in current(self._bench) if dimension.id != measure]
            store(self._bench, [*others, Dimension(id=measure, measure=measure)])

    def remove(self, name: str) -> None:
        store(self._bench, [d for d in current(self._bench) if d.id != name])
        self._removed.add(name)
        self._refresh()

    def _add(self) -> None:
        if not (name := self.new_name.value.strip()):
            raise PromptlabError("Give the new dimension a short name.")
        if not self.new_description.value.strip():
            raise PromptlabError("Under “A good answer…”, say in a sentence what one does.")
        store(
            self._bench, [*current(self._bench), Dimension(id=name, description=self.new_description.value)]
        )
        self.new_name.value = self.new_description.value = ""

    def _tailored(self) -> None:
        found = suggest_dimensions(self._bench.path, tailor=True)
        rubric = Rubric(self._bench.path)
        self._unticked |= {dimension.id: dimension for dimension in rubric.dimensions}
        # Once dimensions are in the file or have been run, dropping one could hide a loss.
        fixed = rubric.setup.experiment.dimensions or self._bench.result
        kept = {d.id: d for d in rubric.dimensions} if fixed else {}
        for dimension in found:
            if dimension.id not in kept or kept[dimension.id] in rubric.suggestions:
                kept[dimension.id] = dimension
        store(self._bench, kept.values())

    def _keep(self) -> None:
        path = save_dimensions(current(self._bench))
        self.message.show(Text(f"Saved in {path}. Every workbench now offers them.", "quiet"))


def _advice(n: int) -> Text:
    ticked = f"{count(n, 'dimension')} ticked."
    aim = f"{ticked} Aim for {FEWEST} to {MOST}:"
    if n < FEWEST:
        return Text(f"{aim} add what the change might break.", "warning")
    if n > MOST:
        return Text(f"{aim} each one costs calls, and raises the bar for the others.", "warning")
    return Text(f"{ticked} {FEWEST} to {MOST} is a good number.", "quiet")
