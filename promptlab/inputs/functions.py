"""The user's own functions: finding them, telling when they change, and passing them what they ask for."""

import hashlib
import importlib
import inspect
import os
import re
import sys
import sysconfig
import threading
import traceback
import uuid
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

from promptlab.cases.cells import Frame
from promptlab.cases.tables import as_read, find_column
from promptlab.errors import PromptlabError, did_you_mean, listing
from promptlab.files import digest
from promptlab.redaction import redact_error

_WHOLE_CASE = ("case", "row")
_NOT_AN_ANSWER = (*_WHOLE_CASE, "input", "question", "reference", "expected", "context")
_OURS = Path(__file__).parent.parent
_folders: dict[Path, dict[str, str]] = {}
"""Each folder that code has run from, and that code as it was last loaded."""
_first_run_with: WeakKeyDictionary[Callable[..., Any], dict[str, str]] = WeakKeyDictionary()
_importing = threading.Lock()


class Importer:
    """Imports from beside the experiment, afresh for each run so that edits take effect."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules: dict[str, Any] = {}
        self._code: dict[str, str] = {}
        self._used = False

    def code(self) -> dict[str, str]:
        """The user's source files that are loaded so far, each with its hash when it was first seen."""
        if self._used:
            self._code = _loaded_code(self._folder) | self._code
            _folders[self._folder] = self._code
        return dict(self._code)

    def find(self, target: Any, owner: str) -> Callable[..., Any]:
        self._used = True
        if callable(target):
            return self._current(target, owner)
        module, _, name = str(target).partition(":")
        if not module or not name:
            raise PromptlabError(f'{owner}: write the function as "module:name", such as "app:answer".')
        module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
        if module not in self._modules:
            try:
                self._modules[module] = self._import(module)
            except (Exception, SystemExit) as error:
                cause = describe_crash(error)
                raise PromptlabError(
                    f'{owner}: cannot import "{module}" ({cause}). It must be installed or beside '
                    "the experiment file, and run without errors."
                ) from error
        found = self._modules[module]
        for step in name.split("."):
            known = [n for n in dir(found) if not n.startswith("_")]
            if (found := getattr(found, step, None)) is None:
                raise PromptlabError(f'{owner}: "{module}" has no "{name}". {did_you_mean(step, known)}')
        if not callable(found):
            raise PromptlabError(f'{owner}: "{target}" is not a function. Name one that returns the result.')
        return found  # type: ignore[no-any-return]

    def _current(self, function: Callable[..., Any], owner: str) -> Callable[..., Any]:
        """A function given as an object keeps the state that a notebook gave it, until its code is edited."""
        if _has_a_name(function, self._folder):
            code = _loaded_code(self._folder) | _first_run_with.get(function, {})
            _first_run_with[function] = code
            if code_changed(self._folder, code):
                return self.find(f"{function.__module__}:{function.__qualname__}", owner)
        elif code_changed(self._folder, _folders.get(self._folder, {})):
            self._reload(owner)
        self.code()
        return function

    def _reload(self, owner: str) -> None:
        """A cell's function holds the modules themselves. They are listed with helpers before their users."""
        for name, path in list(_own_modules(self._folder)):
            if (self._folder / path).is_file():
                _remove_bytecode(sys.modules[name])
                try:
                    importlib.reload(sys.modules[name])
                except (Exception, SystemExit) as error:
                    raise PromptlabError(
                        f"{owner}: cannot load {path} again ({describe_crash(error)}). Correct it."
                    ) from error

    def _import(self, module: str) -> Any:
        with _importing:
            _folders.setdefault(self._folder, {})
            if not self._modules:
                # Another experiment's folder may have had modules of the same names.
                for name in {name for folder in list(_folders) for name, _ in _own_modules(folder)}:
                    _remove_bytecode(sys.modules.pop(name))
            if (self._folder / f"{module}.py").is_file() and module not in dict(_own_modules(self._folder)):
                sys.modules.pop(module, None)
            # It stays on the path, since a function may import its neighbours only when it is called.
            sys.path[:] = [str(self._folder), *(p for p in sys.path if p != str(self._folder))]
            importlib.invalidate_caches()
            no_bytecode = sys.dont_write_bytecode
            sys.dont_write_bytecode = True
            try:
                return importlib.import_module(module)
            finally:
                sys.dont_write_bytecode = no_bytecode
                self.code()


def code_changed(folder: Path, code: Mapping[str, str]) -> bool:
    """Whether a file that ``Importer.code`` listed has since been edited or removed."""
    return any(_hash(folder / path) != known for path, known in code.items())


def _loaded_code(folder: Path) -> dict[str, str]:
    return {path.as_posix(): _hash(folder / path) for _, path in _own_modules(folder) if path.suffix == ".py"}


def _hash(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    except OSError:
        return ""


def _has_a_name(function: Callable[..., Any], folder: Path) -> bool:
    """Whether it can be found again as "module:name" in one of the user's files."""
    if not inspect.isfunction(function) or function.__globals__.get(function.__qualname__) is not function:
        return False
    file, root = Path(function.__globals__.get("__file__", "")).resolve(), folder.resolve()
    return function.__module__ != "__main__" and file.is_relative_to(root) and _is_source(file, root)


def _remove_bytecode(module: object) -> None:
    """It is matched by the second, so it would hide a quick edit."""
    spec = getattr(module, "__spec__", None)
    if spec and (bytecode := spec.cached):
        with suppress(OSError):
            Path(bytecode).unlink()


def _own_modules(folder: Path) -> Iterator[tuple[str, Path]]:
    """The user's modules from within the folder, whoever imported them, and their paths from it."""
    roots = {f"{root}{os.sep}" for root in (os.path.normpath(folder.absolute()), folder.resolve())}
    for name, module in sys.modules.copy().items():
        # Asking a lazy module for an attribute would load it.
        attributes = object.__getattribute__(module, "__dict__") if inspect.ismodule(module) else {}
        # A package with no __init__.py has only its folder, and would hand out its old modules.
        place = attributes.get("__file__")
        if place is None:
            with suppress(KeyError, TypeError):
                place = next(iter(attributes["__path__"]), None)
        if not isinstance(place, str) or name in ("__main__", "__mp_main__"):
            continue
        place = os.path.normpath(place)
        root = next((root for root in roots if place.startswith(root)), None)
        if root and _is_source(Path(place), Path(root)):
            yield name, Path(place).relative_to(root)


def _is_source(path: Path, folder: Path) -> bool:
    """An environment can lie in the experiment's folder, and its libraries must not be loaded twice."""
    parts = path.relative_to(folder).parts
    if any(part in ("site-packages", "dist-packages") or part.startswith(".") for part in parts):
        return False
    if path.is_relative_to(_OURS) or path.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    return path.suffix == ".py" or path.is_dir()


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations may name types that are imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


class Binding:
    """Calls a function with the values that its parameters name.

    A parameter named after a column gets that cell, and ``case`` gets the whole row. Otherwise the
    first one gets the subject: the input for a function that answers, the answer for one that checks.
    """

    def __init__(self, function: Callable[..., Any], cases: Frame, owner: str, *, checks: bool) -> None:
        self.function = function
        try:
            parameters = list(signature(function).parameters.values())
        except ValueError:
            parameters = [inspect.Parameter("subject", inspect.Parameter.VAR_POSITIONAL)]
        if not parameters:
            subject = "answer" if checks else "input"
            raise PromptlabError(f"{owner}: the function takes no arguments. Give it one, for the {subject}.")
        first, *others = parameters
        if checks and first.name in _NOT_AN_ANSWER:
            raise PromptlabError(
                f'{owner}: the first parameter gets the answer, but is called "{first.name}". '
                f"Write it as (answer, {first.name})."
            )
        self._first = None if checks else self._source(first.name, cases)
        self._first_keyword = first.name if first.kind is first.KEYWORD_ONLY else None
        self._named: dict[str, str] = {}
        for parameter in others:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if source := self._source(parameter.name, cases):
                self._named[parameter.name] = source
            elif parameter.default is parameter.empty:
                raise PromptlabError(
                    f'{owner}: no column fills the parameter "{parameter.name}". Give it a default, '
                    f'or name it "case" or one of {listing(cases.columns)}.'
                )
        given = list(self._named.values())
        if not checks:
            given.insert(0, self._first or "input")
        if "*" in given:
            given = [column for column in cases.columns if column != "id"]
        self.columns: list[str] = list(dict.fromkeys(given))
        """The columns of a case that the function is given."""

    @staticmethod
    def _source(name: str, cases: Frame) -> str | None:
        if name in _WHOLE_CASE:
            return "*"
        column = find_column(cases, name)
        return column and as_read(cases, column)

    def __call__(self, subject: Any, row: Mapping[str, Any]) -> Any:
        # An agent that appends to its messages must not change what the other side is asked.
        subject, values = deepcopy((subject, {**row, "*": dict(row)}))
        named = {name: values[source] for name, source in self._named.items()}
        first = values[self._first] if self._first else subject
        if self._first_keyword:
            return self.function(**{self._first_keyword: first}, **named)
        return self.function(first, **named)


def describe_crash(error: BaseException) -> str:
    """The error, and the last line of the user's own code that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((str(_OURS), *map(sysconfig.get_path, ("stdlib", "purelib"))))
    ]
    where = f" ({Path(frames[-1].filename).name} line {frames[-1].lineno})" if frames else ""
    # Cut only after redacting, since half of a key is not recognised.
    return f"{type(error).__name__}: {redact_error(str(error))[:500]}{where}"


# What a run writes, or a notebook saves by itself. Any other file may hold the function's code or prompt.
_WRITTEN = (".log", ".out", ".html", ".xml", ".ipynb", ".pyc", ".lock", "labels.jsonl")
_LIBRARIES = ("site-packages", "node_modules", "__pycache__")
_MOST_FILES, _SMALL_FILE = 10_000, 100_000


def stamp(function: Any, folder: Path, but: str) -> str:
    """A hash of the function, the values that it names, and the project's files ``but`` the experiment's."""
    project = next((up for up in [folder, *folder.resolve().parents] if (up / ".git").exists()), folder)
    files = sorted(islice(_files(project, but), _MOST_FILES))
    with suppress(Exception):  # A repr is the user's code too.
        if len(files) < _MOST_FILES:
            state = re.sub(r" at 0x\w+", "", " ".join(_state(function, set())))
            return digest([state, list(map(_version, files))])
    return uuid.uuid4().hex


def _state(value: Any, seen: set[int]) -> Iterator[str]:
    if id(value) in seen:
        return
    if inspect.ismodule(value):
        yield _version(Path(getattr(value, "__file__", None) or os.devnull))
        return
    seen.add(id(value))
    yield repr(value)
    parts = [getattr(value, name, None) for name in ("__wrapped__", "__func__", "__self__", "func")]
    if inspect.isfunction(value) and "site-packages" not in value.__code__.co_filename:
        source = _spelt(value.__code__)
        words = sorted(set(re.findall(r"\w+", source)))
        yield f"{source} {value.__defaults__} {value.__kwdefaults__} {list(map(os.environ.get, words))}"
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
        parts += map(value.__globals__.get, words)
    elif not inspect.isclass(value):
        yield repr(getattr(value, "__dict__", None))
        parts += [method for method in vars(type(value)).values() if inspect.isfunction(method)]
    for part in parts:
        yield from _state(part, seen)


def _spelt(code: CodeType) -> str:
    constants = [_spelt(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def _files(project: Path, but: str) -> Iterator[Path]:
    for root, folders, names in os.walk(project):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _LIBRARIES]
        yield from (Path(root, name) for name in names if name != but and not name.endswith(_WRITTEN))


def _version(file: Path) -> str:
    with suppress(OSError):
        found = file.stat()
        if found.st_size:
            return str(crc32(file.read_bytes()) if found.st_size < _SMALL_FILE else found.st_mtime)
    return ""
