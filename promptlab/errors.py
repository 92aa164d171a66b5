"""The errors that users see, and the pieces their messages share."""

import difflib
import importlib
import importlib.metadata
import json
import re
from collections.abc import Collection, Iterable
from types import ModuleType


class PromptlabError(Exception):
    """Something the user can fix. The message gives the place, the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own code.
        return [f"{type(self).__name__}: {self}"]


class Stopped(PromptlabError):
    """A run ended at its budget or on request. Its replies are cached, so running again resumes it."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote the first few names, for a message."""
    quoted = [f'"{name}"' for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    close = difflib.get_close_matches(name.lower(), names, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of {listing(names, 20)}."


def check_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise PromptlabError(f'No {kind} is called "{name}". {did_you_mean(str(name), known)}')


def without_ci_commands(text: str, sign: str = "\\#") -> str:
    """For a log. CI runners obey "##[error]" or "##vso[" anywhere, and "::" at the start of a line."""
    text = re.sub(r"(?<=#)#(?=\w*\[)", lambda _: sign, text)
    return re.sub(r"(?m)^(\s*)::", r"\1\\::", text)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or give the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PromptlabError(
            f'This needs "{module}", from the "{extra}" extra. Install it with: '
            f'pip install "{_requirement(extra)}"'
        ) from error


def _requirement(extra: str) -> str:
    # The package is on no index, so name the place that this copy was installed from.
    origin = importlib.metadata.distribution("promptlab-toolkit").read_text("direct_url.json")
    if origin is None:
        return f"promptlab-toolkit[{extra}]"
    place = json.loads(origin)
    return f"promptlab-toolkit[{extra}] @ {'git+' if 'vcs_info' in place else ''}{place['url']}"
