"""Loading a model from Hugging Face by name."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from promptlab.errors import PromptlabError, import_extra


def version(name: str) -> str:
    """The model's name and revision. It does not load the weights, so a cached run stays quick."""
    return f"{name}@{_revision(name)}"


def load(name: str, architecture: str) -> tuple[Any, Any]:
    """The tokenizer and the model, in float32, which CPUs run faster than the stored precision."""
    transformers, revision = import_extra("transformers", "local"), _revision(name)
    with _downloading(name), _no_progress_bars(transformers.utils.logging):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        model = getattr(transformers, architecture).from_pretrained(name, revision=revision, dtype="float32")
    return tokenizer, model.eval()


@functools.cache
def _revision(name: str) -> str:
    hub = import_extra("huggingface_hub", "local")
    # A copy on disk wins: it needs no network, and results do not move when the model's authors publish.
    path = hub.try_to_load_from_cache(name, "config.json")
    if not isinstance(path, str):
        with _downloading(name):
            path = hub.hf_hub_download(name, "config.json")
    return Path(path).parent.name


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, its HTTP client and the file readers share no narrower base.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise PromptlabError(
            f'Could not load the local model "{name}": {cause}\n'
            "Its first use downloads up to 750 MB from Hugging Face. Check the connection and the free disk "
            "space, and unset HF_HUB_OFFLINE; or point HF_HOME at a cache that holds the model."
        ) from error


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
