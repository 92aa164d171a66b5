"""The keys that turn one reply into a whole exchange: what tools return, and what the user says next."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import field_serializer, model_validator

from promptlab.inputs.schema import BadKey, Settings
from promptlab.inputs.settings import Count, Model
from promptlab.inputs.sources import function_name


class ToolResult(Settings):
    column: str | None = None
    text: str | None = None
    function: Any = None

    @model_validator(mode="before")
    @classmethod
    def _one_form(cls, data: Any) -> Any:
        if callable(data):
            return {"function": data}
        if not isinstance(data, Mapping) or sum(value is not None for value in data.values()) != 1:
            raise ValueError('give exactly one of {column: status}, {text: ...} or {function: "mocks:find"}.')
        return data

    @field_serializer("function")
    def _by_name(self, function: Any) -> str | None:
        return None if function is None else function_name(function)


class Conversation(Settings):
    turns: str | None = None
    """The column of the user's later messages."""
    user: str | None = None
    """Or else the persona from which ``model`` plays the user."""
    model: Model | None = None
    max_turns: Count = 6

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.turns) == bool(self.user):
            raise ValueError('give exactly one of {turns: COLUMN} or {user: "You are {{persona}}."}.')
        for key in ("model", "max_turns"):
            if self.turns and key in self.model_fields_set:
                raise BadKey(key, "this is for a model that plays the `user`. With `turns`, remove it.")
        return self
