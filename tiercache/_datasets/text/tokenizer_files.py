"""Loading a tokenizer by name: a `tokenizer.json`, or a model's folder, here, in a store or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from tiercache._base.extras import require
from tiercache._base.urls import is_url, without_query
from tiercache._client.cache import Cache
from tiercache.errors import ConfigError, StoreError


def _read(cache: Cache, name: str, file: str = "") -> str:
    """Return the text of the file `name`, or of `file` in the folder or model of that name."""
    path = Path(name).expanduser()
    if is_url(name):
        return cache.read(f"{name.removesuffix('/')}/{file}" if file else name).decode("utf-8-sig")
    if not file or path.exists() or name.startswith(("/", ".", "~")):
        return (path / file).read_text("utf-8-sig")
    hub = require("huggingface_hub", "text")
    try:
        return Path(hub.hf_hub_download(name, file)).read_text("utf-8-sig")
    except hub.utils.EntryNotFoundError as error:
        is_unreachable = isinstance(error, hub.utils.LocalEntryNotFoundError)
        raise (ConnectionError if is_unreachable else FileNotFoundError)(str(error)) from None


def _setting(cache: Cache, folder: str, file: str, key: str) -> Any:
    try:
        return json.loads(_read(cache, folder, file)).get(key)
    except FileNotFoundError:
        return None


def _eos(cache: Cache, folder: str, tokenizer: Any) -> int | None:
    """Return the token that transformers would take. Older models, such as GPT-2, name it only in `config.json`."""
    if token := _setting(cache, folder, "tokenizer_config.json", "eos_token"):
        number = tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)
    else:
        number = _setting(cache, folder, "config.json", "eos_token_id")
    return number if isinstance(number, int) else None


def load(cache: Cache, name: str) -> tuple[Any, int | None]:
    """Return a `tokenizers.Tokenizer`, and the id that ends a text if the files beside it name one."""
    kind = require("tokenizers", "text").Tokenizer
    try:
        if without_query(name).endswith(".json") or Path(name).expanduser().is_file():
            return kind.from_str(_read(cache, name)), None
        tokenizer = kind.from_str(_read(cache, name, "tokenizer.json"))
        return tokenizer, _eos(cache, name, tokenizer)
    except StoreError:
        raise
    except Exception as error:  # the library raises no narrower kind
        raise ConfigError(
            f"cannot load the tokenizer {without_query(name)} ({error}): name a tokenizer.json, its folder, or a model "
            "on the Hub"
        ) from None
