"""A simulated task whose truth is known: planted faults, a noisy judge, tagger and rewriter.

An answer is the list of its faults. A line of the prompt mends one fault, and some lines also make the
answers ramble, which a third dimension guards against.
"""

import json
import random
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from string import ascii_lowercase
from unittest import mock

from promptlab.models.request import Reply
from promptlab.models.senders import Direct

START = "You help the customers of a shop."
DIMENSIONS = {"accuracy": ["guesses", "overpromises"], "tone": ["scolds"], "focus": ["rambles"]}
EMPTY_THEMES = ["hedges", "jokes"]
_PLANTED = {"guesses": 0.25, "overpromises": 0.25, "scolds": 0.3}
_RESIDUAL, _HARMED = 0.03, 0.45


def quoted(text, name):
    return [found[1] for found in re.findall(rf"<({name}_[0-9a-f]{{8}})>\n(.*?)\n</\1>", text, re.DOTALL)]


@dataclass
class World:
    seed: int = 0
    planted: dict = field(default_factory=lambda: dict(_PLANTED))
    noise: float = 0.05
    """How often the judge or the tagger errs."""
    skill: float = 0.5
    """How often an edit mends the fault that it aims at."""
    harmful: float = 0.25
    """How often an edit makes the answers ramble."""
    calls: int = 0

    def rates(self, prompt):
        rates = {f: _RESIDUAL if f"Never {f}." in prompt else rate for f, rate in self.planted.items()}
        return rates | {
            "rambles": _HARMED if "Say more." in prompt else _RESIDUAL,
            "hedges": 0.3,
            "jokes": 0.1,
        }

    def quality(self, prompt):
        """The true pass rate, averaged over the dimensions."""
        total, rates = 0, self.rates(prompt)
        for faults in DIMENSIONS.values():
            passing = 1
            for fault in faults:
                passing *= 1 - rates.get(fault, 0)
            total += passing
        return total / len(DIMENSIONS)

    def _random(self, *key):
        return random.Random(repr((self.seed, *key)))

    def answer(self, prompt, question):
        self.calls += 1
        shown = []
        for fault, rate in self.rates(prompt).items():
            # Most cases are hard or easy under any wording. The others are drawn afresh for each prompt.
            wording = prompt if self._random(question, fault, "fickle").random() < 0.3 else ""
            if self._random(question, fault, wording).random() < rate:
                shown.append(fault)
        return f"Reply {self._random(prompt, question).randrange(10**9)}: {' '.join(shown)}"

    def judge(self, dimension, answer):
        self.calls += 1
        found = [fault for fault in DIMENSIONS[dimension] if fault in answer]
        passed = bool(found) == (self._random(dimension, answer).random() < self.noise)
        return {
            "reason": "Fine." if passed else f"It {' and '.join(found) or 'falls short'}.",
            "pass": passed,
        }

    def rewrite(self, prompt, feedback, key, aim=""):
        """It takes the fault that it is aimed at, or else one that the feedback names."""
        self.calls += 1
        rng = self._random(prompt, feedback, key)
        seen = [fault for fault in self.planted for _ in range(feedback.count(fault))]
        aimed = [fault for fault in seen if fault in aim]
        mends = seen and rng.random() < self.skill
        line = f"Never {rng.choice(aimed or seen)}." if mends else f"Mind rule {rng.randrange(1000)}."
        return f"{prompt}\n{line}" + (" Say more." if rng.random() < self.harmful else "")

    def reply(self, messages, schema, repeat=0):
        text = messages[-1]["content"]
        if schema is None:
            return self.answer(messages[0]["content"], text)
        keys = schema["json_schema"]["schema"]["properties"]
        examples = "\n".join(quoted(text, "example"))
        if "prompt" in keys:
            aim = text.rpartition("Aim at")[2]
            return {
                "reason": "A try.",
                "prompt": self.rewrite(quoted(text, "prompt")[0], examples, repeat, aim),
            }
        if "pass" in keys:
            return self.judge(re.search(r"criterion\?\n(\w+)", text)[1], quoted(text, "answer")[0])
        self.calls += 1
        if "cases" in keys:
            letters = self._random(text, repeat).choices
            return {"cases": [{"input": "".join(letters(ascii_lowercase, k=60))} for _ in range(15)]}
        if "themes" in keys:
            names = [name for name in [*self.planted, "rambles"] if name in examples]
            names = [*sorted(names, key=examples.count, reverse=True), *EMPTY_THEMES]
            return {"themes": [{"name": name, "description": f"The answer {name}."} for name in names]}
        answer, names = quoted(text, "answer")[0], keys["present"]["items"]["enum"]
        return {
            "present": [n for n in names if (n in answer) != (self._random(n, answer).random() < self.noise)]
        }

    def script(self, call):
        """For a scripted server, which is not told the number of a repeat."""
        return self.reply(call.body["messages"], call.body.get("response_format"), self.calls)

    @contextmanager
    def serving(self):
        """In place of the network, so that all else is the real path."""

        async def send(_, request):
            reply = self.reply(request.messages, request.settings.get("response_format"), request.repeat)
            return Reply(reply if isinstance(reply, str) else json.dumps(reply), "simulated")

        with mock.patch.object(Direct, "send", send), mock.patch.object(Direct, "prepare"):
            yield

    def experiment(self, n=150, *, judged_guard=False):
        dimensions = [{"id": name, "description": f"Has {name}.", "grader": "judge"} for name in DIMENSIONS]
        if not judged_guard:
            dimensions[-1] = {"id": "focus", "rule": {"not_contains": "rambles"}}
        return {
            "cases": [
                {"id": f"s{self.seed}-{i}", "input": f"Question {i} of {self.seed}?"} for i in range(n)
            ],
            "candidate": {"text": START},
            "model": {"name": "openai/simulated", "api_base": "http://127.0.0.1/v1"},
            "dimensions": dimensions,
        }
