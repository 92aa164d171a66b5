"""Loading a model, from Hugging Face by name or from a folder."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from promptlab.errors import PromptlabError, import_extra
from promptlab.files import digest

Source = str | Path
"""A name on the hub, or a folder."""

_MODEL_FILES = (".json", ".jinja", ".safetensors", ".bin", ".model")


def version(source: Source) -> str:
    """The model's name and revision. It does not load the weights, so a cached run stays quick."""
    if isinstance(source, str):
        return f"{source}@{_revision(source)}"
    files = sorted(file for file in source.iterdir() if file.suffix in _MODEL_FILES)
    return f"{source.name}@{digest([_hash(file, file.stat().st_ctime_ns) for file in files])}"


@functools.cache
def _hash(file: Path, changed: int) -> str:
    with _loading(file.parent), file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def load(source: Source, architecture: str, dtype: str = "float32") -> tuple[Any, Any]:
    """The tokenizer and the model. No code that comes with them is run."""
    transformers = import_extra("transformers", "local")
    options = {"revision": _revision(source) if isinstance(source, str) else None, "trust_remote_code": False}
    with _loading(source), _no_progress_bars(transformers.utils.logging):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        model = getattr(transformers, architecture).from_pretrained(source, dtype=dtype, **options)
    return tokenizer, model.eval()


@functools.cache
def _revision(name: str) -> str:
    hub = import_extra("huggingface_hub", "local")
    with _loading(name):
        # A copy on disk wins: it needs no network, and results do not move when its authors publish.
        path = hub.try_to_load_from_cache(name, "config.json")
        if not isinstance(path, str):
            path = hub.hf_hub_download(name, "config.json")
    return Path(path).parent.name


@contextmanager
def _loading(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, its HTTP client and the file readers share no narrower base.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        remedy = (
            "Its first use downloads it from Hugging Face. Check the name, the connection and the free disk "
            "space, and unset HF_HUB_OFFLINE; or point HF_HOME at a cache that holds the model."
        )
        if isinstance(source, Path):
            remedy = "The folder must hold a model and its tokenizer, as `save_pretrained` writes them."
        raise PromptlabError(f'Could not load the local model "{source}": {cause}\n{remedy}') from error


@contextmanager
def _no_progress_bars(logging: Any) -> Iterator[None]:
    # The setting is global, and a notebook's other models should keep their bars.
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()
