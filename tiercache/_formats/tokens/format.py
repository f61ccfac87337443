"""Windows of tokens, in bare files or in those of NumPy, llm.c, Megatron, Dolma and datatrove."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiercache._base.arguments import whole_number
from tiercache._base.columns import Columns
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges, ints
from tiercache._base.units import GIB, KIB
from tiercache._base.urls import without_query
from tiercache._client.client import Client
from tiercache._client.finding import FoundObjects
from tiercache._client.sinks import Flat
from tiercache._client.wanted import Wanted
from tiercache._formats import magics
from tiercache._formats.base import Format, Indexing, fetched
from tiercache._formats.located import Located, Read
from tiercache._formats.manifest import Index, Manifest
from tiercache._formats.tokens import token_indexes
from tiercache._formats.tokens.fields import MOST_SEQ_LEN, TOKEN_BYTES, checked_eos, window_fields
from tiercache._formats.tokens.token_files import token_files
from tiercache._formats.tokens.token_headers import TokenStream, UnreadableError, stream_of
from tiercache._formats.tokens.token_indexes import Described
from tiercache.errors import ConfigError, DatasetError

_NPY_HEAD_BYTES = 16 * KIB
_MOST_UNSAMPLED_FILES = 1024
_PROBED_FILES = 64
_DIGITS = re.compile(r"\d+")

_Header = TokenStream | UnreadableError | None


def _is_npy(url: str) -> bool:
    return without_query(url).lower().endswith(".npy")


def _asked_dtype(options: dict[str, Any]) -> np.dtype[Any] | None:
    return np.dtype(options["dtype"]) if "dtype" in options else None


def _header(url: str, head: bytes, size: int, options: dict[str, Any]) -> _Header:
    try:
        return stream_of(without_query(url), head, size, _asked_dtype(options), options["header_bytes"])
    except UnreadableError as error:
        return error


def _probes(objects: Sequence[ObjectInfo]) -> list[ObjectInfo]:
    """A few files that stand for all: one of each pattern of names, the rarest first, and others spread evenly."""
    by_pattern = defaultdict(list)
    for row, info in enumerate(objects):
        by_pattern[_DIGITS.sub("0", without_query(info.url))].append(row)
    rows = [group[0] for group in sorted(by_pattern.values(), key=len)[: _PROBED_FILES // 2]]
    rows += np.linspace(0, len(objects) - 1, _PROBED_FILES - len(rows)).astype(int).tolist()
    return [objects[row] for row in sorted(set(rows))]


def _headers(job: Indexing, objects: Sequence[ObjectInfo]) -> dict[str, _Header]:
    """The headers that were looked for, by URL. Where a few of many files have none, the others are not read."""
    # A bare file's first window is read whole, so that loading it later takes no second request.
    dtype = _asked_dtype(job.options)
    window_bytes = 0 if dtype is None else job.options["seq_len"] * dtype.itemsize
    head_bytes = min(max(window_bytes, magics.HEAD_BYTES), _NPY_HEAD_BYTES)

    def read(some: Sequence[ObjectInfo]) -> dict[str, _Header]:
        reads = [(info, 0, _NPY_HEAD_BYTES if _is_npy(info.url) else head_bytes) for info in some]
        heads = zip(some, job.read(reads, exact=True), strict=True)
        return {info.url: _header(info.url, head, info.size, job.options) for info, head in heads}

    headers = read(objects if job.thorough or len(objects) <= _MOST_UNSAMPLED_FILES else _probes(objects))
    if any(headers.values()):
        headers |= read([info for info in objects if info.url not in headers])
    return headers


def _without_header(info: ObjectInfo, described: Described | None, options: dict[str, Any]) -> TokenStream:
    dtype, start, source = _asked_dtype(options), options["header_bytes"], ""
    if described and described.dtype is not None:
        dtype, start, source = described.dtype, 0, described.source
    if dtype is None:
        name = info.url + " has no .npy header, as with Dolma and OLMo, so it" * _is_npy(info.url)
        raise ConfigError(f'{name} does not say what its tokens are: pass their type, such as dtype="uint16"')
    if described and (end := described.tokens * dtype.itemsize) > info.size:
        raise UnreadableError(f"it ends at byte {info.size}, but {described.source} promises {end}")
    return TokenStream(dtype, start, info.size, source)


def _is_whole(stream: TokenStream) -> bool:
    return stream.end >= stream.start and not (stream.end - stream.start) % stream.dtype.itemsize


def _not_whole(stream: TokenStream) -> str:
    return f"its {stream.end} bytes are not a header of {stream.start} and whole {stream.dtype} values"


def _check_options(url: str, stream: TokenStream, dtype: np.dtype[Any], header_bytes: int) -> None:
    """`dtype` is the user's, or else the first file's."""
    is_npy = "npy" in stream.source
    # No vocabulary reaches 2**31, so both types read the same tokens.
    is_alike = not is_npy and {stream.dtype.str, dtype.str} == {"<i4", "<u4"}
    if stream.dtype != dtype and not is_alike:
        raise DatasetError(
            f"{url} holds {stream.dtype}, not {dtype}, as {stream.source} says: a dataset has one dtype, "
            "so leave dtype out, or name only the files of one type"
        )
    if header_bytes not in (0, stream.start) and not is_npy:
        raise DatasetError(
            f"the tokens of {url} start at byte {stream.start}, not {header_bytes}, as {stream.source} says: "
            "leave header_bytes out"
        )


def _check_sizes(streams: dict[str, TokenStream | UnreadableError]) -> None:
    """A size that does not fit the user's dtype is a cut, but many such sizes show that the dtype is wrong."""
    bare = {url: stream for url, stream in streams.items() if isinstance(stream, TokenStream) and not stream.source}
    misfits = [url for url, stream in bare.items() if not _is_whole(stream)]
    are_even = all(bare[url].end % 2 == 0 for url in misfits)
    if misfits and (len(misfits) == len(streams) or (are_even and len(misfits) >= max(2, len(bare) / 4))):
        others = f", nor are those of {len(misfits) - 1} more files" * (len(misfits) > 1)
        raise DatasetError(
            f"{misfits[0]} is not a whole token file: {_not_whole(bare[misfits[0]])}{others}. "
            "Check dtype and header_bytes, and that no file is cut short"
        )


def _streams(
    job: Indexing, objects: Sequence[ObjectInfo]
) -> tuple[dict[str, TokenStream | UnreadableError], dict[str, Any]]:
    """Where each object's tokens lie, by URL, and the manifest's metadata on how that is known."""
    described = token_indexes.descriptions(job, objects)
    untyped = [info for info in objects if (side := described.get(info.url)) is None or side.dtype is None]
    headers = _headers(job, untyped)
    has_npy_headers = any(isinstance(header, TokenStream) and _is_npy(url) for url, header in headers.items())

    def stream(info: ObjectInfo) -> TokenStream | UnreadableError:
        if header := headers.get(info.url):
            return header
        if info.url in described and described[info.url] is None:
            return UnreadableError("its .idx file is cut short, or names no known type")
        if has_npy_headers and _is_npy(info.url) and "dtype" not in job.options:
            return UnreadableError("it lacks the .npy header that the other files have (if it is bare, pass dtype)")
        try:
            return _without_header(info, described.get(info.url), job.options)
        except UnreadableError as error:
            return error

    return {info.url: stream(info) for info in objects}, {"probed": True} if len(headers) < len(untyped) else {}


class Tokens(Format):
    name = "tokens"
    loads_what_it_locates = gathers = True
    warms_whole_objects = True

    def __init__(self, manifest: Manifest, client: Client) -> None:
        super().__init__(manifest, client)
        self._dtype = np.dtype(manifest.meta["dtype"])
        self._seq_len: int = manifest.meta["options"]["seq_len"]
        self._stride: int = manifest.meta["options"]["stride"]
        self._is_unchecked = np.ones(len(manifest.objects), bool) if "probed" in manifest.meta else None
        self._eos: int | None = manifest.meta["options"].get("eos")
        if self._eos is not None:
            if self._dtype.kind == "f" or self._eos > np.iinfo(self._dtype).max:
                raise ConfigError(
                    f"eos cannot be {self._eos}: the tokens of {manifest.table.dataset} are {self._dtype}"
                )
            self.loads_what_it_locates, self.loaded_bytes = False, self._seq_len * TOKEN_BYTES
            self.tokens_per_sample = self._seq_len
        elif self._dtype.isnative and self._seq_len * self._dtype.itemsize < GIB:
            self.array_field = "tokens", np.dtype((self._dtype, (self._seq_len,)))

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "seq_len" not in options:
            raise ConfigError("the tokens format needs seq_len, the number of tokens in a sample")
        seq_len = whole_number(options["seq_len"], "seq_len", 1, MOST_SEQ_LEN)
        checked: dict[str, Any] = {
            "seq_len": seq_len,
            "stride": whole_number(options.get("stride", seq_len), "stride", 1),
            "header_bytes": whole_number(options.get("header_bytes", 0), "header_bytes", 0),
        }
        if "eos" in options:
            checked["eos"] = checked_eos(options["eos"])
        if "dtype" in options:
            try:
                dtype = np.dtype(options["dtype"])
            except (TypeError, ValueError, SyntaxError):
                dtype = np.dtype(object)
            if dtype.kind not in "iuf":
                raise ConfigError(f'dtype cannot be {options["dtype"]!r}: name a NumPy number type, such as "uint16"')
            checked["dtype"] = dtype.str
        return checked

    @classmethod
    def objects_of(cls, found: FoundObjects) -> ObjectTable:
        return token_files(found, reads_text=True)

    @classmethod
    def narrowed(cls, saved: Manifest, job: Indexing) -> Index | None:
        """A manifest serves any `eos`, which changes a sample's fields but not its tokens."""
        options, offsets = saved.meta["options"], saved.arrays["offsets"]
        if job.options.get("eos") == options.get("eos"):
            return None
        meta: dict[str, Any] = {name: saved.meta[name] for name in ("dtype", "probed") if name in saved.meta}
        if job.options.get("dtype", meta["dtype"]) != meta["dtype"] or job.options["seq_len"] != options["seq_len"]:
            return None
        assert saved.starts is not None
        job.options = options | {"eos": job.options["eos"]}
        identity = [meta["dtype"], options["seq_len"], options["stride"], offsets.tolist()]
        return Index(saved.objects, np.diff(saved.starts), {"offsets": offsets}, meta, identity)

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        return token_indexes.side_files(job, list(job.found.objects.urls))

    @classmethod
    def index(cls, job: Indexing) -> Index:
        options, dtype, seq_len = job.options, _asked_dtype(job.options), job.options["seq_len"]
        table = token_files(job.found, reads_text=dtype is not None and dtype.itemsize == 1)
        streams, meta = _streams(job, table.rows())
        for url, stream in streams.items():
            if isinstance(stream, TokenStream):
                dtype = stream.dtype if dtype is None else dtype
                _check_options(url, stream, dtype, options["header_bytes"])
        _check_sizes(streams)
        token_indexes.report_missing(job)
        rows, starts, counts = [], [], []
        for row, (url, stream) in enumerate(streams.items()):
            if not (isinstance(stream, TokenStream) and _is_whole(stream)):
                problem = _not_whole(stream) if isinstance(stream, TokenStream) else stream
                job.damaged(f"{url} is not a whole token file: {problem}")
                continue
            tokens = (stream.end - stream.start) // stream.dtype.itemsize
            if tokens < seq_len:
                job.skipped.append(f"{without_query(url)} is shorter than a window: {tokens} of {seq_len} tokens")
            rows.append(row)
            starts.append(stream.start)
            counts.append(max(0, (tokens - seq_len) // options["stride"] + 1))
        if dtype is None or not rows:
            return Index(table.take(ints([])))
        if not any(counts):
            raise DatasetError(f"{job.found.description} has no file with {seq_len} tokens: check it, and seq_len")
        identity, meta = [dtype.str, seq_len, options["stride"], starts], meta | {"dtype": dtype.str}
        return Index(table.take(ints(rows)), ints(counts), {"offsets": ints(starts)}, meta, identity)

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        rows, numbers = self.manifest.place(indices)
        offsets = self.manifest.arrays["offsets"][rows] + numbers * (self._stride * self._dtype.itemsize)
        return Ranges.of(rows, offsets, np.full(len(rows), self._seq_len * self._dtype.itemsize))

    def locate(self, indices: Ints, run_ends: Ints | None, exact: bool) -> list[Located]:
        found = super().locate(indices, run_ends, exact)
        if exact:
            self._check_starts(found[0].wanted.ranges.rows)
        return found

    def load(self, indices: Ints, read: Read) -> Columns:
        sink, spans = Flat(), self.spans(indices)
        read(Wanted(self.manifest.table, spans), sink)
        tokens = sink.result().view(self._dtype).reshape(len(indices), self._seq_len)
        self._check_starts(spans.rows)
        if self._eos is not None:
            return window_fields(tokens, self._eos)
        return {"tokens": tokens.astype(self._dtype.newbyteorder("="), copy=False)}

    def _check_starts(self, rows: Ints) -> None:
        """Most files were taken to be bare without a look, so each is looked into before any of it is served."""
        if self._is_unchecked is None or not len(rows := np.unique(rows[self._is_unchecked[rows]])):
            return
        starts = Ranges.of(rows, np.zeros_like(rows), np.minimum(self.manifest.objects.sizes[rows], magics.HEAD_BYTES))
        heads = fetched(self._client, self.manifest.table, starts)
        for info, head in zip(map(self.manifest.objects.__getitem__, rows.tolist()), heads, strict=True):
            if _header(info.url, head, info.size, self.manifest.meta["options"]):
                raise DatasetError(
                    f"{info.url} does not start with bare tokens, as the files beside it do: open the manifest "
                    "that `tiercache index` makes, which reads the start of every file"
                )
        self._is_unchecked[rows] = False

    def keys(self, indices: Ints) -> list[str]:
        rows, numbers = self.manifest.place(indices)
        starts = (numbers * self._stride).tolist()
        return [f"{key}:{start}" for key, start in zip(self.manifest.relative_keys(rows), starts, strict=True)]
