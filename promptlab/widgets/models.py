"""The models: the one that answers, each side's own, and the judge."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import ipywidgets as w

from promptlab import Experiment, PromptlabError
from promptlab.inputs.entries import Entries, Keys
from promptlab.inputs.experiment import BASELINE
from promptlab.inputs.settings import Model
from promptlab.models.budget import price
from promptlab.report.page import Text
from promptlab.widgets.bench import Bench, BenchPanel
from promptlab.widgets.parts import Field, View, as_typed, number_in, row, text_box, visible

_MODEL, _JUDGE = ("model",), ("judge",)
# Each box's caption, hint and width.
_NAMING = {
    "model": ("Model that answers", "local, or provider/model", 280),
    "judge": ("Judge", "the same, or another model", 280),
    BASELINE: ("Baseline's model", "the same", 280),
}
_CANDIDATE = ("Candidate's model", "the same; or others, with commas", 280)
_CONNECTION = {
    "api_base": ("Address, if you host it", "http://127.0.0.1:8000/v1", 200),
    "api_key_env": ("Variable that holds its key", "the usual one", 200),
}
_PRICES = {
    "input_cost_per_token": ("$ per million in", "", 125),
    "output_cost_per_token": ("$ per million out", "", 125),
}
_VERDICTS = {"A reason, then a choice": "reason", "The odds of one token": "probability"}

Written = dict[str, Any]


class _Row(w.VBox):  # type: ignore[misc]
    """One place in the file that takes a model. Where it has several, each box lists their values."""

    def __init__(self, panel: BenchPanel, keys: Keys) -> None:
        self._bench, self._keys = panel.bench, keys
        self.fields = {}
        boxes = {"name": _NAMING.get(keys[0], _CANDIDATE), **_CONNECTION, **_PRICES}
        for key, (caption, hint, width) in boxes.items():
            self.fields[key] = Field(panel, caption, text_box(hint), functools.partial(self._set, key), width)
        title = [Text(str(keys[1]), "quiet")] if keys[0] == "candidates" else []
        super().__init__([View(*title), row(*self.fields.values())])

    def mirror(self, entries: Entries) -> None:
        models = _listed(entries[self._keys])
        hosted = [model for model in (Model(**written) for written in models) if not model.local]
        priced = any(price(model, 0, 0) is None or model.written().keys() & _PRICES for model in hosted)
        for key, field in self.fields.items():
            values = [_shown(key, model.get(key)) for model in models]
            field.mirror(values[0] if key != "name" and len(set(values)) == 1 else ", ".join(values))
            visible(field, key == "name" or (priced if key in _PRICES else hosted))

    def _set(self, key: str, text: str) -> None:
        entries, values = Entries(self._bench.path), [value.strip() for value in text.split(",")]
        models = _listed(entries[self._keys])
        if key == "name":
            models = self._named(list(filter(None, values)), models, entries)
        elif len(values) not in (1, len(models)):
            raise PromptlabError("give one value, or one for each model. Write decimals with a point.")
        else:
            values = values if len(values) > 1 else values * len(models)
            models = [m | {key: _stored(key, value)} for m, value in zip(models, values, strict=True)]
        if len(models) > 1 and self._keys[0] in _NAMING:
            raise PromptlabError("name one model. Only a candidate can have several.")
        models = [_routed({k: value for k, value in model.items() if value is not None}) for model in models]
        wanted = models if len(models) > 1 else next(iter(models), None)
        if self._keys[0] == BASELINE and entries[(BASELINE,)] is None:
            # A swap of models starts from one prompt on both sides.
            experiment = Experiment.load(self._bench.path)
            entries.document[BASELINE] = {"text": experiment.draft(next(iter(experiment.contenders)))}
        self._bench.edit(**entries.change(self._keys, wanted))

    def _named(self, names: list[str], old: list[Written], entries: Entries) -> list[Written]:
        """A model that stays keeps its settings. A new one starts from the one that it replaces."""
        pattern = next(iter([*old, *_listed(entries[_MODEL])]), {"name": "local"})
        if self._keys == _JUDGE and not old:
            pattern = Experiment.load(self._bench.path).judge_model.written()
        models, borrowed = [], not old
        for name in names:
            if same := [model for model in old if model["name"] == name]:
                old.remove(same[0])
            models.append(same[0] if same else _renamed(pattern, name, borrowed=borrowed))
        return models


class ModelPanel(BenchPanel):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self.rows: dict[Keys, _Row] = {}
        self._list = w.VBox()
        ways = w.Dropdown(options=_VERDICTS)
        self.verdict = Field(self, "The judge gives", ways, functools.partial(set_verdict, bench), 280)
        self.lay_out(self._list, self.verdict)

    def refresh(self) -> None:
        experiment, entries = self.bench.experiment, Entries(self.bench.path)
        prompted = [side for side in experiment.sources if experiment.draft(side) is not None]
        if prompted and experiment.baseline is None:
            prompted.insert(0, BASELINE)
        sides = dict.fromkeys((*entries.sides[side], "model") for side in prompted)
        places = [_MODEL, *sides, _JUDGE] if prompted else [_JUDGE]
        self.rows = {keys: self.rows.get(keys) or _Row(self, keys) for keys in places}
        for line in self.rows.values():
            line.mirror(entries)
        self._list.children = list(self.rows.values())
        self.verdict.mirror(experiment.judge_model.verdict or "reason")
        visible(self.verdict, not experiment.judge_model.local)


def set_verdict(bench: Bench, verdict: str) -> None:
    bench.edit(judge=Experiment.load(bench.path).judge_model.written() | {"verdict": verdict})


def _listed(written: Any) -> list[Written]:
    models = written if isinstance(written, list) else [written]
    return [model if isinstance(model, dict) else {"name": str(model)} for model in models if model]


def _renamed(model: Written, name: str, *, borrowed: bool) -> Written:
    # A short max_tokens that keeps the local model quick would cut off a hosted model's answers.
    if Model(name=name).local != Model(**model).local:
        return {"name": name}
    dropped = [*_PRICES, "base_model"]
    # A key must never go to another provider, and a server of one's own would answer to any name.
    if _provider(name) and (borrowed or _provider(model["name"]) not in (None, _provider(name))):
        dropped += [*_CONNECTION, "extra_headers"]
    return {key: value for key, value in model.items() if key not in dropped} | {"name": name}


def _routed(model: Written) -> Written:
    """A server of one's own speaks OpenAI's protocol, unless the name says otherwise."""
    if "api_base" in model and not _provider(model["name"]):
        return model | {"name": f"openai/{model['name']}"}
    return model


def _provider(name: str) -> str | None:
    prefix, slash, _ = name.partition("/")
    return prefix if slash and prefix in _providers() else None


@functools.cache
def _providers() -> set[str]:
    # litellm has a folder for each, and importing it to ask would take seconds.
    spec = importlib.util.find_spec("litellm")
    assert spec and spec.origin
    return {"local", "ollama_chat", *(path.stem for path in Path(spec.origin).with_name("llms").iterdir())}


def _shown(key: str, value: Any) -> str:
    return as_typed(value, 1e6) if key in _PRICES else str(value or "")


def _stored(key: str, text: str) -> str | float | None:
    if key in _PRICES and (amount := number_in(text)) is not None:
        return float(f"{amount / 1e6:.10g}")
    return text or None
