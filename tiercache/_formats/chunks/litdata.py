"""LitData's chunks."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from tiercache._base.arguments import whole_number
from tiercache._base.columns import Columns
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import Ints
from tiercache._client.client import Client
from tiercache._formats.base import Indexing
from tiercache._formats.chunks import leaves, repacking
from tiercache._formats.chunks.format import Chunked
from tiercache._formats.chunks.items import Field, Nest, Schema
from tiercache._formats.chunks.listing import Listed
from tiercache._formats.chunks.tables import MAX_SHARD_BYTES, ShardError, Size, table_bytes
from tiercache._formats.chunks.values import Arrays
from tiercache._formats.located import Read
from tiercache._formats.manifest import Manifest
from tiercache._formats.reading import compression
from tiercache._formats.tokens.fields import TOKEN_BYTES, checked_eos, window_fields
from tiercache.errors import ConfigError, DatasetError

_JSON_LIKE = {"str", "bytes", "int", "float", "bool", "json", "pickle"}
_NESTS = {"dict": "dict", "OrderedDict": "dict", "defaultdict": "dict", "list": "list", "deque": "list"}
_NESTS |= {"tuple": "tuple", "namedtuple": "tuple"}


class _Chunk(msgspec.Struct):
    filename: str
    chunk_size: Size
    chunk_bytes: Size
    dim: Size | None = None


class _Config(msgspec.Struct):
    data_format: list[str] | None = None
    data_spec: str | None = None
    compression: str | None = None
    compression_level: str | None = None
    encryption: Any = None
    item_loader: str | None = None
    types: Any = None


class _LitDataIndex(msgspec.Struct):
    chunks: list[_Chunk]
    config: _Config | None


class _Node(msgspec.Struct):
    type: str | None
    context: Any
    children_spec: "list[_Node]"


def _tree(node: _Node, numbers: Iterator[int], url: str) -> int | Nest:
    if node.type is None:
        return next(numbers)
    if (kind := _NESTS.get(node.type.rpartition(".")[2])) is None:
        raise DatasetError(f"the samples of {url} hold a {node.type}: write them as dicts, lists and tuples")
    members = tuple(_tree(child, numbers, url) for child in node.children_spec)
    if kind != "dict":
        return Nest(kind, members)
    context = json.loads(node.context) if isinstance(node.context, str) else node.context
    keys = context.get("dict_context") if isinstance(context, dict) else context
    keys = msgspec.convert(keys, tuple[str | int | float | bool | None, ...])
    if len(keys) != len(members):
        raise ValueError("its data_spec has a dict without one key for each value")
    return Nest(kind, members, keys)


def _schema(config: _Config, has_tokens: bool, url: str) -> tuple[Schema, bool]:
    """The schema, and whether its samples are dicts that the writer may have stored as Arrow rows."""
    if not config.data_format:
        raise ValueError("it has no data_format")
    fields = tuple(map(Field, config.data_format))
    if has_tokens:
        return Schema(fields[:1], (("tokens", 0),), is_bare=True), False
    numbers = itertools.count()
    tree = _tree(msgspec.json.decode(config.data_spec or "", type=tuple[int, _Node])[1], numbers, url)
    if next(numbers) != len(fields):
        raise ValueError("its data_spec does not match its data_format")
    if isinstance(tree, int):
        return Schema(fields, (("data", tree),)), False
    names = map(str, tree.keys if tree.kind == "dict" else range(len(tree.members)))
    is_json_like = tree.kind == "dict" and _JSON_LIKE.issuperset(config.data_format)
    return Schema(fields, tuple(zip(names, tree.members, strict=True))), is_json_like


def _token_bytes(schema: Schema) -> int:
    decode = leaves.decoder(schema.fields[0].encoding)
    if not isinstance(decode, Arrays) or not schema.fields[0].encoding.startswith("no_header_"):
        raise ValueError(f"its tokens have the encoding {schema.fields[0].encoding!r}")
    return decode.head(b"").dtype.itemsize


class LitData(Chunked):
    """Chunks, packed "whole" (one zstd stream), by "sample" (a frame for each item) or "sniffed" (any other)."""

    name = "litdata"
    decoder = staticmethod(leaves.decoder)

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        if "eos" in self._options:
            self.tokens_per_sample = seq_len = self._options["seq_len"]
            self.loaded_bytes = seq_len * TOKEN_BYTES

    def load(self, indices: Ints, read: Read) -> Columns:
        columns = super().load(indices, read)
        return (
            window_fields(np.array([*columns["tokens"]]), self._options["eos"]) if "eos" in self._options else columns
        )

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        window = {"seq_len": whole_number(options["seq_len"], "seq_len", 1)} if "seq_len" in options else {}
        if "eos" in options:
            if not window:
                raise ConfigError("eos is for windows of tokens: pass seq_len too, or pass eos to tiercache.sequences")
            window["eos"] = checked_eos(options["eos"])
        return super().checked_options(options) | window

    @staticmethod
    def parse(text: bytes, url: str) -> list[Listed]:
        index = msgspec.json.decode(text, type=_LitDataIndex)
        if not index.chunks:
            return []
        config = index.config or _Config()
        if config.encryption:
            raise DatasetError(f"the chunks of {url} are encrypted, which is not supported: write them unencrypted")
        if config.item_loader == "ParquetLoader":
            raise DatasetError(f'{url} lists Parquet files: open them with format="parquet"')
        if config.item_loader not in (None, "PyTreeLoader", "TokensLoader"):
            raise DatasetError(f"the chunks of {url} need a {config.item_loader}: write them with the default loader")
        if config.compression and config.compression.partition(":")[0] != "zstd":
            raise DatasetError(f"{url} names the unknown compression {config.compression!r}: upgrade tiercache")
        schema, is_json_like = _schema(config, config.item_loader == "TokensLoader", url)
        packing = {"sample": "sample", "batch": "sniffed"}.get(config.compression_level or "", "")
        packing = packing or ("sniffed" if is_json_like and config.types else "")
        token_bytes = _token_bytes(schema) if schema.is_bare else 0
        others = tuple(config.types) if is_json_like and isinstance(config.types, dict) else ()
        listed = []
        for chunk in index.chunks:
            table = table_bytes(chunk.chunk_size)
            sizes = (chunk.chunk_bytes, chunk.chunk_bytes + table)  # early writers did not count the table
            if token_bytes:
                sizes = (table + (chunk.dim or 0) * token_bytes,) * 2
            entry = Listed(chunk.filename, chunk.chunk_size, schema, sizes, sizes[0], packing, chunk.dim or 0)
            entry = replace(entry, has_items=not is_json_like, other_columns=others)
            if config.compression and chunk.filename.endswith(suffix := f".{config.compression}.bin"):
                inflated = replace(entry, name=chunk.filename.removesuffix(suffix) + ".bin")
                entry = replace(entry, stored_bytes=(), packing="whole", instead=inflated)
            listed.append(entry)
        return listed

    @classmethod
    def shards(cls, job: Indexing) -> list[tuple[ObjectInfo, Listed]]:
        """An index does not say whether dicts were stored as Arrow rows, so one chunk of each schema is asked."""
        shards = super().shards(job)
        if seq_len := job.options.get("seq_len"):
            if len(schemas := {shard.schema for _, shard in shards}) > 1 or not all(each.is_bare for each in schemas):
                raise ConfigError(f"{job.found.description} is not token chunks of one type: leave seq_len out")
            if shards and all(shard.tokens < seq_len for _, shard in shards):
                raise DatasetError(f"{job.found.description} has no chunk with {seq_len} tokens: lower seq_len")
        firsts = {shard.schema: info for info, shard in reversed(shards) if not shard.has_items}
        tails = job.read([(info, max(0, info.size - 8), 8) for info in firsts.values()], exact=True)
        rowed = {schema for schema, tail in zip(firsts, tails, strict=True) if tail == repacking.ARROW_MAGIC}
        for at, (info, shard) in enumerate(shards):
            if shard.schema in rowed:
                shards[at] = info, replace(shard, packing=shard.packing or "sniffed")
            elif not shard.has_items:
                shards[at] = info, replace(shard, has_items=True)
        return shards

    @staticmethod
    def described(listed: Schema, description: bytes) -> Schema:
        try:
            return msgspec.json.decode(description, type=Schema) if description else listed
        except msgspec.DecodeError:
            raise ShardError(f"has a damaged table: at byte 4 it skips {len(description)} bytes") from None

    @staticmethod
    def unpack(data: bytes, packing: str, plain_bytes: int) -> bytes:
        if packing == "whole":
            data = compression.inflate(data, "zstd", MAX_SHARD_BYTES)
            if len(data) - plain_bytes not in (0, table_bytes(int.from_bytes(data[:4], "little"))):
                raise ShardError(f"inflates to {len(data)} bytes, but its index.json says {plain_bytes}")
        return repacking.plain(data, has_item_frames=packing == "sample")

    def window_bytes(self) -> int:
        return self._options["seq_len"] * _token_bytes(self._kinds[0][0]) if "seq_len" in self._options else 0
