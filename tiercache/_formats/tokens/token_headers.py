"""What a token file's own header says of it: NumPy's, or llm.c's. No I/O."""

import io
import logging
import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from tiercache._formats import magics
from tiercache._formats.tokens.token_files import compressed, not_tokens

log = logging.getLogger("tiercache")

NPY_MAGIC = b"\x93NUMPY"
_LLM_C = struct.Struct("<3i1012s")
_LLM_C_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}  # by magic number and version, for GPT-2 and for Llama 3
_LLM_C_OTHERS = {20240522: "llm.c evaluation", 20240328: "llm.c tokenizer"}
_LLM_C_OTHERS |= dict.fromkeys((20240326, 20240327, 20240803), "llm.c checkpoint")
_STAND_IN = re.compile(rb"version https://git-lfs|\s*(?i:<!doctype html|<html|<\?xml )")
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?(?:\[\s*)?\{\s*"[\w .-]+"\s*:')


class UnreadableError(Exception):
    """The file is damaged, or is an array that is no stream of tokens. The message calls the file "it"."""


class TokenStream(NamedTuple):
    """A file's tokens lie from byte `start` to byte `end`. `source` is what says so, or empty if the user did."""

    dtype: np.dtype[Any]
    start: int
    end: int
    source: str


def _npy(url: str, head: bytes, size: int) -> TokenStream:
    file = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except Exception as error:  # NumPy's header parser has many ways to fail
        raise UnreadableError(f"its .npy header at byte 0 is damaged ({error})") from None
    if dtype.kind not in "iuf":
        raise UnreadableError(f"it holds {dtype}, not a stream of numbers. To read it, save it as an array of integers")
    if fortran_order and sum(length > 1 for length in shape) > 1 and 0 not in shape:
        raise UnreadableError(f"it holds {dtype} in Fortran order. To read it, save np.ascontiguousarray(array)")
    end = file.tell() + math.prod(shape) * dtype.itemsize
    if end > size:
        raise UnreadableError(f"it ends at byte {size}, but its header promises {end}")
    if end < size:
        log.warning(
            "tiercache: the array in %s ends at byte %d of %d, and the rest is left out. Save one array to a file",
            *(url, end, size),
        )
    return TokenStream(dtype, file.tell(), end, "its .npy header")


def _llm_c(url: str, head: bytes, size: int, asked: np.dtype[Any] | None) -> TokenStream | None:
    """The header is 256 int32: a magic number, a version, the count of tokens, and zeros."""
    magic, version, count, rest = _LLM_C.unpack_from(head.ljust(_LLM_C.size, b"\0"))
    if magic in _LLM_C_OTHERS and 0 < version < 16:
        raise not_tokens(url, _LLM_C_OTHERS[magic])
    fitting = next((width for width in (2, 4) if count > 0 and _LLM_C.size + count * width == size), None)
    width = _LLM_C_WIDTHS.get((magic, version))
    # Forks of llm.c keep the layout, but have other magic numbers, or wider tokens under GPT-2's.
    if width is None and magic >> 20 and 0 < version < 16 and not any(rest):
        width = fitting
    elif width == 2 and fitting == 4 and asked is not None and asked.itemsize == 4:
        width = 4
    if width is None:
        return None
    end = _LLM_C.size + count * width
    if count < 0 or end != size:
        raise UnreadableError(f"it ends at byte {size}, but its llm.c header promises {end}")
    return TokenStream(np.dtype(f"<u{width}"), _LLM_C.size, end, "its llm.c header")


def stream_of(url: str, head: bytes, size: int, asked: np.dtype[Any] | None, header_bytes: int) -> TokenStream | None:
    """What the header in a file's first bytes says, or None if the file has no header that is known here.

    A file of another format raises `DatasetError`, unless the user has said how long its header is.
    """
    is_npy = url.lower().endswith(".npy")
    if head.startswith(NPY_MAGIC) or (is_npy and NPY_MAGIC.startswith(head)) or b"'fortran_order': " in head[:128]:
        return _npy(url, head, size)
    if (stream := _llm_c(url, head, size, asked)) or header_bytes:
        return stream
    if kind := magics.format_of(head):
        raise not_tokens(url, kind)
    if magics.codec_of(head):
        raise compressed(url)
    if asked is None or asked.itemsize > 1:  # where a token is a byte, any text is tokens
        if _STAND_IN.match(head):
            header = "its .npy header at byte 0 is damaged: " * is_npy
            raise UnreadableError(f"{header}it is a Git LFS pointer or a web page, as a failed download leaves")
        if _JSON.match(head):
            raise not_tokens(url, "jsonl")
    return None
