"""The experiment: the one description that widgets, Python and the command line share."""

import io
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.files import StrPath
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.settings import NUMBER, Amount, BadKey, Count, Limit, Model, Thresholds, Versioned
from promptlab.inputs.sources import Conversation, Source, ToolResult, expanded, is_grid

BASELINE, CANDIDATE = "baseline", "candidate"
HELD_BACK_SHARE = 0.4

_from_dotenv: dict[str, str] = {}

# The starts of the settings that say how to reach a model, as against how it should answer.
_CONNECTION = (
    *("api_version", "extra_headers", "deployment_id", "organization", "base_model", "model_id", "num_ctx"),
    *("aws_", "vertex_", "azure_"),
)


class Experiment(Versioned):
    """Cases, the prompts to compare or gate, the models, and the dimensions.

    Load one with ``Experiment.load(path)``, or pass the file's keys as arguments. From Python,
    ``cases`` may be a DataFrame or a list of dicts, and a side may be a function.
    """

    cases: Any = None
    columns: dict[str, str | None] = Field(default_factory=dict)
    sample: Count | None = None
    case_system: Literal["drop", "keep"] | None = None
    baseline: Source | None = None
    candidate: Source | None = None
    candidates: dict[str, Source] = Field(default_factory=dict)
    intent: str = ""
    instructions: str | None = None
    model: Model = Field(default_factory=lambda: Model(name="local"))
    judge: Model | None = None
    dimensions: list[Dimension] = Field(default_factory=list)
    repeats: Annotated[Count, Field(le=100)] = 1
    max_cost: Amount | None = None
    max_calls: Limit | None = None
    labels: Path | None = None
    held_back: Annotated[float, NUMBER, Field(ge=0, lt=1)] = 0
    baseline_run: Path | None = None
    thresholds: Thresholds = Field(default_factory=Thresholds)
    judge_prompt: Source | None = None
    tool_results: dict[str, ToolResult] = Field(default_factory=dict)
    max_steps: Count = 8
    conversation: Conversation | None = None

    _path: Path | None = PrivateAttr(None)
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="before")
    @classmethod
    def _lists_make_a_grid(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if is_grid(data.get(BASELINE)):
            raise BadKey(BASELINE, "there is one baseline. Give it one file and one model.")
        if is_grid(data.get(CANDIDATE)) and not data.get("candidates"):
            return {**data, CANDIDATE: None, "candidates": expanded(data[CANDIDATE])}
        if not isinstance(data.get("candidates"), Mapping):
            return data
        named: dict[str, Any] = {}
        for name, side in data["candidates"].items():
            named |= expanded(side, str(name))
        return {**data, "candidates": named}

    @field_validator("cases")
    @classmethod
    def _some_cases(cls, cases: Any) -> Any:
        like_a_source = isinstance(cases, dict) and list(cases) == ["file"]
        several_files = isinstance(cases, list) and any(isinstance(case, str) for case in cases)
        if like_a_source or several_files or isinstance(cases, int | float):
            raise ValueError("name the file of cases, as in `cases: cases.csv`.")
        return cases

    @field_validator("held_back", mode="before")
    @classmethod
    def _usual_share(cls, share: Any) -> Any:
        flags = {"true": HELD_BACK_SHARE, "yes": HELD_BACK_SHARE, "false": 0, "no": 0}
        return flags.get(str(share).lower(), share)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.candidate is None) == (not self.candidates):
            raise BadKey("candidate", "give either `candidate` or `candidates`, as in {file: prompts/v2.md}.")
        if BASELINE in self.candidates:
            raise BadKey("candidates", f'"{BASELINE}" names the other side. Rename that candidate.')
        if "max_steps" in self.model_fields_set and not self.tool_results:
            raise BadKey("max_steps", "no tool is run without `tool_results`. Add those, or remove this.")
        for name, count in Counter(dimension.id for dimension in self.dimensions).items():
            if count > 1:
                raise BadKey("dimensions", f'the id "{name}" is used {count} times. Give each its own.')
        answering = {"model": self.model} | {name: source.model for name, source in self.sources.items()}
        judging = "model" if "model" in self.model_fields_set else next(iter(self.sources))
        for name, model in answering.items():
            if model and model.verdict and (self.judge or name != judging):
                key = name if name in ("model", BASELINE, CANDIDATE) else "candidates"
                raise BadKey(key, f"{model.name} only answers here. Move `verdict` to the `judge`.")
        return self

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read an experiment file. Its paths are relative to it, and a .env beside it is read too."""
        _read_dotenv(Path(path).with_name(".env"))
        return cls.from_document(parse_yaml(read_text(Path(path)), str(path), round_trip=True), Path(path))

    @classmethod
    def from_document(cls, document: Any, path: Path) -> Self:
        if not isinstance(document, dict):
            raise PromptlabError(
                f"{path}: not an experiment file. `promptlab init` writes one to start from."
            )
        experiment = cls.parse(document, str(path))
        experiment._path, experiment._folder = path.absolute(), path.absolute().parent
        return experiment

    def replace(self, **changes: Any) -> Self:
        """A copy with some keys changed. The file is left as it is."""
        changed = type(self)(**{key: getattr(self, key) for key in self.model_fields_set} | changes)
        changed._path, changed._folder = self._path, self._folder
        return changed

    @property
    def path(self) -> Path | None:
        return self._path

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def name(self) -> str:
        return self._path.name if self._path else "experiment"

    @property
    def contenders(self) -> dict[str, Source]:
        """The candidates by name, whichever key gave them."""
        return {CANDIDATE: self.candidate} if self.candidate else self.candidates

    def contender(self, name: str | None = None) -> str:
        """The named candidate, or the only one."""
        names = list(self.contenders)
        if name is None and len(names) > 1:
            raise PromptlabError(
                f"{self.name} has several candidates, and this needs one. {did_you_mean('', names)}"
            )
        if name is not None and name not in names:
            raise PromptlabError(f'{self.name} has no candidate "{name}". {did_you_mean(name, names)}')
        return name or names[0]

    @property
    def sources(self) -> dict[str, Source]:
        return ({BASELINE: self.baseline} if self.baseline else {}) | self.contenders

    @property
    def judge_model(self) -> Model:
        """With no ``judge``, the model that answers also judges."""
        if self.judge:
            return self.judge
        model = self.model if "model" in self.model_fields_set else self.model_of(next(iter(self.sources)))
        # Settings such as tools or a short max_tokens suit the answers, not a verdict.
        own = {key for key in model.settings if not key.startswith(_CONNECTION)}
        return Model(**model.model_dump(exclude=own))

    @property
    def has_exchanges(self) -> bool:
        return bool(self.tool_results or self.conversation)

    @property
    def user_model(self) -> Model | None:
        """The model that plays the user, if one does. It is the same for every side."""
        if self.conversation and self.conversation.user:
            return self.conversation.model or self.judge_model
        return None

    def model_of(self, side: str) -> Model:
        return self.sources[side].model or self.model

    @property
    def labels_path(self) -> Path:
        return self.folder / (self.labels or "labels.jsonl")

    def draft(self, side: str) -> str | None:
        """A side's prompt as it stands: "" if it is yet to be written, and None if it has other answers."""
        source = self.sources.get(side)
        if source is None or (source.file and not source.git and not (self.folder / source.file).exists()):
            return ""
        return source.prompt(self.folder)

    @property
    def files(self) -> list[Path]:
        """The files that it is read from."""
        sources = [*self.sources.values(), self.judge_prompt]
        named = [self.path, self.cases, self.labels_path, self.baseline_run, *(s.file for s in sources if s)]
        return [self.folder / path for path in named if isinstance(path, str | os.PathLike)]

    @property
    def has_cases(self) -> bool:
        named = isinstance(self.cases, str | os.PathLike)
        return (self.folder / self.cases).exists() if named else self.cases is not None

    @property
    def cases_source(self) -> Any:
        if not self.has_cases:
            problem = f"{self.name} has no `cases`. Name a file of them"
            if self.cases is not None:
                problem = f"{self.folder / self.cases}: no such file. Check the name and the folder"
            raise PromptlabError(f"{problem}, or write some: promptlab cases {self.name} --generate 30")
        return self.folder / self.cases if isinstance(self.cases, str | os.PathLike) else self.cases


def _read_dotenv(path: Path) -> None:
    """The real environment wins. What an earlier .env set gives way, so that a corrected key takes effect."""
    if not path.is_file():
        return
    from dotenv import dotenv_values

    for name, value in dotenv_values(stream=io.StringIO(read_text(path))).items():
        if value is not None and os.environ.get(name) in (None, _from_dotenv.get(name)):
            os.environ[name] = _from_dotenv[name] = value


ExperimentLike = Experiment | StrPath


def names_experiment(source: StrPath) -> bool:
    """Whether this is the path of an experiment file, as against a run's path or a prompt's text."""
    return "\n" not in str(source) and str(source).lower().endswith((".yaml", ".yml"))


def as_experiment(experiment: ExperimentLike) -> Experiment:
    if isinstance(experiment, Experiment):
        return experiment
    if not isinstance(experiment, str | os.PathLike):
        raise PromptlabError(
            f"Pass an Experiment or the path of its file, not a {type(experiment).__name__}."
        )
    return Experiment.load(experiment)
