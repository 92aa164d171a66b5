"""The cases that went wrong, as a model reads them, and the themes that it sees in them."""

from collections.abc import Sequence

from pydantic import Field, create_model

from promptlab.graders.base import Output, Pointwise, Score
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.prompts import Case
from promptlab.inputs.settings import Model
from promptlab.models.replies import StrictReply
from promptlab.models.session import Session
from promptlab.redaction import redact
from promptlab.run.engine import Engine
from promptlab.stats.sampling import uniform_hash
from promptlab.workflows.writing import Sections, request

MOST_THEMES = 5
_LOST, _WON, _LONGEST = 10, 3, 1500
_PROPOSE = f"""Each example has a faulty answer. What do those answers do wrong? Name 1 to {MOST_THEMES} \
different faults, the commonest first. A name is three to six plain words that start with a verb and say \
what the answer does wrong, and never the subject of the input. Its description is one sentence that starts \
with "The answer", by which a reader of any single answer can tell whether it has that fault.
Reply with one JSON object:
{{"themes": [{{"name": "...", "description": "..."}}]}}"""
_TAGGING = """You say which themes one answer shows. Go by each description, and name a theme only if it is \
clearly true of the answer. Often none is. The themes are:"""
_TAG = 'Which themes does this answer show? Reply {"present": ["name"]}, or {"present": []} for none.'


class _Theme(StrictReply):
    name: str = Field(pattern=r"\S")
    description: str = Field(pattern=r"\S")


class _Themes(StrictReply):
    themes: list[_Theme]


class Tagger(Pointwise):
    """It sees one answer at a time, and nothing that tells the sides apart."""

    paid = True

    def __init__(self, judge: Model, themes: dict[str, str]) -> None:
        super().__init__(Dimension(id="(themes)", description="Shows no theme.", grader="judge"))
        self.judge, self.themes = judge, themes
        names = Field(json_schema_extra={"items": {"type": "string", "enum": list(themes)}})
        self.form = create_model("present", __base__=StrictReply, present=(list[str], names))

    async def mark(self, session: Session, case: Case, output: Output) -> Score:
        material = [
            ("input", case.question),
            ("context", case.context),
            *(("reference", reference) for reference in case.references),
            ("answer", output.shown or ""),
        ]
        task = "\n".join([_TAGGING, *(f"{name}: {text}" for name, text in self.themes.items())])
        asked = request(self.judge, material, _TAG, self.form, task=task)
        named = {name.strip().casefold() for name in (await session.ask(asked, self.form)).parsed.present}
        present = [name for name in self.themes if name.casefold() in named]
        return output.score(float(not present), metadata={"present": present})


def shows(tagged: Score, theme: str) -> bool:
    return tagged.metadata is not None and theme in tagged.metadata["present"]


def sampled(cases: Sequence[Case]) -> list[Case]:
    """One case of each unit, in a seeded order."""
    units = {case.unit: case for case in cases}
    return sorted(units.values(), key=lambda case: uniform_hash(case.unit, "themes"))


def failing(engine: Engine, case: Case, side: int = -1) -> list[str]:
    """The graders' reasons against one side's answer, by default the candidate's."""
    reasons = []
    for task in engine.tasks:
        values = [score.value for score in task.scores[case.id, 0]]
        own = task.scores[case.id, 0][side]
        # Where orders disagree, the judge went by position.
        undisputed = not task.grader.pairwise or values.count(1) == 1
        if own.value is not None and own.value < 0.5 and undisputed:
            reasons.append(f"{task.grader.dimension.id}: {own.reason}")
    return reasons


def evidence(engine: Engine, cases: Sequence[Case]) -> Sections:
    """Mostly the candidate's failures, and a few of the baseline's. The faulty answer is shown first."""
    lost = [(case, -1) for case in cases if failing(engine, case)][:_LOST]
    won = [(case, 0) for case in cases if failing(engine, case, 0) and not failing(engine, case)]
    # The judge's reasons go by letter, and each is from the order in which the faulty answer came first.
    label = "Faulty answer (A)" if any(task.grader.pairwise for task in engine.tasks) else "Faulty answer"
    sections = []
    for case, side in [*lost, *won[: max(_WON, _LOST // 2 - len(lost))]]:
        answers = [engine.outputs[variant.name, case.id, 0].shown or "" for variant in engine.variants]
        parts = {"Input": case.question, "Context": case.context, "Right answer": "\n".join(case.references)}
        parts[label] = answers.pop(side) or "(empty)"
        parts["Another answer (B)"] = "".join(answers)
        parts["The grader says"] = " ".join(failing(engine, case, side))
        lines = [f"{name}: {text[:_LONGEST]}" for name, text in parts.items() if text]
        sections.append(("example", "\n".join(lines)))
    return sections


async def propose_themes(session: Session, judge: Model, examples: Sections) -> dict[str, str]:
    """Each theme's description, by its name."""
    if not examples:
        return {}
    reply = await session.ask(request(judge, examples, _PROPOSE, _Themes), _Themes)
    themes: dict[str, str] = {}
    for theme in reply.parsed.themes:
        name, description = redact(theme.name.strip()), redact(theme.description)
        # A small model gives every theme the same name.
        if name in themes:
            name = f"{name} {len(themes) + 1}"
        if description not in themes.values():
            themes[name] = description
    return dict(list(themes.items())[:MOST_THEMES])
