"""Telling token files, by their names, from the side files and the other data that lie beside them. No I/O."""

import re

from tiercache._base.objects import ObjectTable
from tiercache._base.urls import without_query
from tiercache._client.finding import FoundObjects
from tiercache._formats import registry
from tiercache._formats.base import warn_left_out
from tiercache._formats.reading import compression
from tiercache.errors import DatasetError

_TOKEN_ENDINGS = (".bin", ".npy", ".ds")
_NOTE_ENDINGS = (
    *(".idx", ".index", ".metadata", ".loss", ".datalist"),  # Megatron and datatrove
    *(".model", ".vocab", ".tiktoken", ".bpe"),  # tokenizers
    *(".json", ".yaml", ".yml", ".toml", ".csv", ".tsv", ".pkl", ".pickle", ".md", ".txt", ".html", ".log"),
    *(".py", ".ipynb", ".sh", ".md5", ".sha256", ".lock", ".done", "license", "licence", "notice", "sums"),
)
_NOTE_FOLDERS = re.compile(r"(?:^|/)(?:\.[^/]*|completions/\d{5})(?:/|$)")  # the second is datatrove's
# These are named like tokens: Megatron's cached sample orders, OLMo's masks, and a tokenizer's own tables.
_LOOKALIKES = re.compile(
    r"(?:_indexmap_[^/]*|_(?:doc|sample|shuffle)_idx|-(?:document|sample|shuffle|dataset|dataset_sample)_index)\.npy$"
    r"|(?:labels?|loss|attention)[_-]mask[^/]*\.(?:npy|bin)$|tokenizer\.bin$"
)
_OTHER_DATA = re.compile(r"\.(npz|pt|pth|ckpt|safetensors|gguf|jpe?g|png|webp|tiff?|gif|wav|flac|mp3|mp4|pdf|sqlite)$")


def not_tokens(url: str, kind: str) -> DatasetError:
    remedy = f'open it with format="{kind}" and no seq_len, or name' if kind in registry.NAMES else "name"
    return DatasetError(f"{url} holds {kind} data, not bare tokens: {remedy} only the token files, such as with a glob")


def _other_format(key: str) -> str | None:
    name = key.rpartition("/")[2]
    if match := _OTHER_DATA.search(name):
        return match[1]
    kind = registry.by_name(name) if "." in name else None  # tokens too may be named `train-00000-of-00008`
    return None if kind == "tokens" else kind


def token_files(found: FoundObjects, reads_text: bool) -> ObjectTable:
    """The objects that are named like token files or by the user, or else all that could be token files.

    With `reads_text` a token is a byte, so a text file that the user named is taken too.
    """

    def role(key: str) -> str:
        is_named, name = found.root + key in found.named, found.bare(key).lower()
        if name.endswith(_TOKEN_ENDINGS):
            return "note" if _LOOKALIKES.search(name) and not is_named else "tokens"
        if is_named and reads_text and name.endswith(".txt"):
            return "tokens"
        if compression.without_extension(name).endswith(_NOTE_ENDINGS):
            return "note"
        if is_named:
            return "tokens"
        if _NOTE_FOLDERS.search(name):
            return "note"
        return "other" if _other_format(name) else "unknown"

    roles = {key: role(key) for key in (url[len(found.root) :] for url in found.objects.urls)}

    def having(*wanted: str) -> ObjectTable:
        return found.where(lambda key: roles[key] in wanted)

    advice = "If they are data, pass a list of all the objects"
    if len(table := having("tokens")):
        warn_left_out(having("unknown", "other"), "are not .bin, .npy or .ds files", advice)
    elif len(table := having("unknown")):
        warn_left_out(having("other"), "are named like data of another format", "Open those by themselves")
    elif not len(table := having("other")):
        notes = having("note")
        first = f", only notes and side files such as {without_query(notes.urls[0])}" if len(notes) else ""
        raise DatasetError(f"{found.description} has no token files{first}: name the .bin, .npy or .ds files")
    for url in map(without_query, table.urls):
        if url.lower().endswith(_TOKEN_ENDINGS):
            continue
        if kind := _other_format(url.lower()):
            raise not_tokens(url, kind)
        if compression.by_extension(url):
            raise compressed(url)
    return table


def compressed(url: str) -> DatasetError:
    return DatasetError(f"{url} is compressed, but token files are read by ranges: store it uncompressed")
