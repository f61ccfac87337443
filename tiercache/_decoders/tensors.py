"""Decoders for files that hold several named arrays: NumPy's `.npz`, safetensors, and torch's `.pt`."""

import contextlib
import io
import pickle
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._base.sample_errors import MisfitError
from tiercache._base.units import KIB, format_size
from tiercache._decoders.decoder import Decoder, Features, checked_bytes
from tiercache._decoders.kinds import refusal
from tiercache._decoders.plain import Npy
from tiercache._formats.reading.compression import limit_for
from tiercache.errors import ConfigError, SampleError

_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_LEGACY_TORCH_MAGIC = re.compile(rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)
_SAFE_TORCH = "2.10"  # in earlier ones, crafted files got past `weights_only`
_CONTAINER_BYTES, _ENTRY_BYTES = KIB, 128
_SAFETENSORS_DTYPES = {"BOOL": "?", "BF16": "<u2", "C64": "<c8"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "UIF" for bits in (8, 16, 32, 64)[kind == "F" :]
}


def _check_size(stored_bytes: int, decoded_bytes: int) -> None:
    if decoded_bytes > (limit_bytes := limit_for(stored_bytes)):
        raise MisfitError(
            f"it decodes to more than {format_size(limit_bytes)}, the limit for a file of "
            f"{format_size(stored_bytes)}: store it uncompressed or in smaller parts"
        )


class _NamedArrays(Decoder):
    def __init__(self, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise ConfigError(f"name cannot be {name!r}: pass the name of one array, or nothing for all of them")
        self._name = name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def _chosen(self, names: Collection[Any]) -> list[Any]:
        if self._name is not None and self._name not in names:
            raise MisfitError(f"it has no array {self._name!r}, only {', '.join(map(str, list(names)[:20])) or 'none'}")
        return list(names) if self._name is None else [self._name]

    def _result(self, arrays: Mapping[Any, Any]) -> Any:
        return Features(arrays) if self._name is None else arrays[self._name]

    def _refusal(self, data: bytes, what: str) -> SampleError:
        problem = f"these {len(data)} bytes are not {what}: they start with {data[:12]!r}"
        return refusal(data, type(self).__name__, problem)

    @contextlib.contextmanager
    def _archive(self, data: bytes, what: str) -> Iterator[zipfile.ZipFile]:
        """Open a zip archive whose members are within the limit. `zipfile` inflates none beyond its stated size."""
        if not data.startswith(_ZIP_MAGICS):
            raise self._refusal(data, what)
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                _check_size(len(data), sum(member.file_size for member in archive.filelist))
                if {member.compress_type for member in archive.filelist} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
                    raise MisfitError(f"it is not {what}, since its members are neither stored nor deflated")
                yield archive
        except (SampleError, MemoryError):
            raise
        except Exception as error:  # a damaged directory or stream fails in many ways
            raise SampleError(f"it is {what} that is cut short or damaged: {error}") from None


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # with no size, it would inflate all of a stream that understates it


def _is_of_torch(archive: zipfile.ZipFile) -> bool:
    return any(name.endswith("/data.pkl") for name in archive.namelist())


class Npz(_NamedArrays):
    """Decodes a `.npz` file to a dict of NumPy arrays. Pickled arrays are refused.

    Args:
        name: Decode only this array, and give it in place of the dict.
    """

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        arrays = {}
        with self._archive(checked_bytes(data, "a .npz file"), "a .npz file") as archive:
            members = {one.filename.removesuffix(".npy"): one for one in archive.filelist if not one.is_dir()}
            if _is_of_torch(archive):
                raise MisfitError("it is a .pt file, not a .npz file: use decoders.Pt()")
            for name in self._chosen(members):
                if not (content := _member(archive, members[name])).startswith(np.lib.format.MAGIC_PREFIX):
                    raise MisfitError(f"its member {members[name].filename} is no array: name the array that you need")
                try:
                    arrays[name] = Npy().decode(content, seed)
                except MisfitError:
                    raise MisfitError(
                        f"its array {name!r} is pickled, so loading it could run any code: name the array that you need"
                    ) from None
        return self._result(arrays)


class Safetensors(_NamedArrays):
    """Decodes a safetensors file to a dict of NumPy arrays. It needs the `safetensors` extra.

    NumPy has no bfloat16, so that becomes float32, with the same values.

    Args:
        name: Give only this array, in place of the dict.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        require("safetensors", "safetensors")

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        safetensors, data = require("safetensors", "safetensors"), checked_bytes(data, "a safetensors file")
        if data[8:9] != b"{":
            raise self._refusal(data, "a safetensors file")
        try:
            tensors = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError as error:
            raise SampleError(f"the safetensors file is cut short or damaged: {error}") from None
        return self._result({name: self._array(name, tensors[name]) for name in self._chosen(sorted(tensors))})

    @staticmethod
    def _array(name: str, tensor: Mapping[str, Any]) -> NDArray[Any]:
        if (dtype := _SAFETENSORS_DTYPES.get(tensor["dtype"])) is None:
            raise MisfitError(f"its array {name!r} is of {tensor['dtype']}, which NumPy lacks: store it in 16 bits")
        array = np.frombuffer(tensor["data"], dtype)
        if tensor["dtype"] == "BF16":
            array = (array.astype(np.uint32) << 16).view(np.float32)
        return array.reshape(tensor["shape"])


class Pt(_NamedArrays):
    """Decodes what `torch.save` wrote, with NumPy arrays for its tensors. It needs torch 2.10 or later.

    A file may hold tensors, numbers and text, and dicts, lists and tuples of those. Other objects are refused, and no
    code of theirs runs. NumPy has no bfloat16 or float8, so those become float32, with the same values.

    Args:
        name: Give only this entry of the file's dict.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._torch()

    @staticmethod
    def _torch() -> Any:
        torch = require("torch", "torch")
        if torch.__version__ < _SAFE_TORCH:  # which torch compares as versions
            raise ConfigError(
                f"a .pt file could run code in torch {torch.__version__}: install torch {_SAFE_TORCH} or later, "
                "or store the samples as safetensors"
            )
        return torch

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        torch, data = self._torch(), checked_bytes(data, "a .pt file")
        if not _LEGACY_TORCH_MAGIC.match(data):
            self._check_archive(data)
        try:
            value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
                raise MisfitError(
                    f"it holds a {named[1]}, and loading that could run any code: save only tensors, numbers and text"
                ) from None
            cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
            raise SampleError(f"the .pt file is cut short, damaged, or not of weights only: {cause}") from None
        if self._name is not None:
            value = value[self._chosen(value if isinstance(value, Mapping) else ())[0]]
        try:
            return _Converter(torch, len(data)).converted(value)
        except RecursionError:
            raise MisfitError("its values are nested too deeply, or contain themselves") from None

    def _check_archive(self, data: bytes) -> None:
        """Check the sizes, and the checksums, which torch writes and does not read."""
        with self._archive(data, "a .pt file") as archive:
            if not _is_of_torch(archive):
                raise MisfitError("it is a zip archive, but no .pt file: for a .npz file, use decoders.Npz()")
            for member in archive.filelist:
                if member.CRC:  # `set_crc32_options` can leave them out
                    _member(archive, member)


class _Converter:
    """Makes arrays of tensors. It counts their bytes, since a few stored values can stand for any number."""

    def __init__(self, torch: Any, stored_bytes: int) -> None:
        self._torch, self._stored_bytes, self._decoded_bytes = torch, stored_bytes, 0

    def _count(self, size_bytes: int) -> None:
        self._decoded_bytes += size_bytes
        _check_size(self._stored_bytes, self._decoded_bytes)

    def converted(self, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, Mapping | list | tuple):
            self._count(_CONTAINER_BYTES + _ENTRY_BYTES * len(value))
            if isinstance(value, Mapping):
                return Features({name: self.converted(item) for name, item in value.items()})
            return (list if isinstance(value, list) else tuple)(map(self.converted, value))
        if not isinstance(value, torch.Tensor):
            return value
        widens = value.is_floating_point() and value.dtype not in (torch.float16, torch.float32, torch.float64)
        self._count(value.numel() * (4 if widens else value.element_size()))
        try:
            return (value.float() if widens else value).contiguous().numpy(force=True)
        except (TypeError, RuntimeError) as error:
            raise MisfitError(f"NumPy cannot hold one of its tensors: {error}") from None
