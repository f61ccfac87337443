"""Telling what a file is from its first bytes, so that a sound file in the wrong decoder is not called damaged."""

import re
from typing import NamedTuple

from tiercache._base.sample_errors import MisfitError, UnrecognisedError
from tiercache.errors import SampleError

_HEAD_BYTES = 4096
_READS = {
    "Audio": "a sound file",
    "Example": "a tf.train.Example",
    "Image": "an image",
    "Json": "JSON",
    "Npy": "a .npy file",
    "Npz": "a .npz file",
    "Pt": "a .pt file",
    "Safetensors": "a safetensors file",
    "Text": "text",
    "Video": "a video",
}


class Kind(NamedTuple):
    """A kind of file. `decoder` names the built-in decoder that reads it, if there is one."""

    name: str
    decoder: str | None
    signature: bytes


_KINDS = (
    Kind("a JPEG image", "Image", rb"\xff\xd8\xff"),
    Kind("a PNG image", "Image", rb"\x89PNG"),
    Kind("a GIF image", "Image", rb"GIF8[79]a"),
    Kind("a WebP image", "Image", rb"RIFF....WEBP"),
    Kind("a DICOM image", None, rb".{128}DICM"),
    Kind("a TIFF image", "Image", rb"II[*+]\x00|MM\x00[*+]"),
    Kind("a JPEG 2000 image", "Image", rb"\x00\x00\x00\x0cjP  |\xff\x4f\xff\x51"),
    Kind("an AVIF image", "Image", rb"....ftyp(....){0,5}avi[fs]"),
    Kind("a HEIC (HEIF) image", "Image", rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)"),
    Kind("a JPEG XL image", None, rb"\xff\x0a|\x00\x00\x00\x0cJXL "),
    Kind("an SVG image", None, rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg[\s>]"),
    Kind("an OpenEXR image", None, rb"\x76\x2f\x31\x01"),
    Kind("a Radiance HDR image", None, rb"#\?(RADIANCE|RGBE)"),
    Kind("a colour PFM image", None, rb"PF\s+\d+\s+\d+\s"),
    Kind("a PAM image", None, rb"P7\s+WIDTH"),
    Kind("a NIfTI image", None, rb".{344}n[+i]1\x00"),
    Kind("a PDF document", None, rb"%PDF-"),
    Kind("a WAV file", "Audio", rb"(RIFF|RIFX|RF64)....WAVE"),
    Kind("a FLAC file", "Audio", rb"fLaC"),
    Kind("an Ogg file", "Audio", rb"OggS"),
    Kind("an MP3 file", "Audio", rb"ID3[\x02-\x04]"),
    Kind("an AAC file", "Audio", rb"\xff[\xf0\xf1\xf8\xf9]"),
    Kind("an M4A file", "Audio", rb"....ftypM4[AB] "),
    Kind("a video clip", "Video", rb"\x89tiercache clip\n"),
    Kind("an MP4 file", "Video", rb"....ftyp"),
    Kind("a WebM or Matroska file", "Video", rb"\x1a\x45\xdf\xa3"),
    Kind("a .npy file", "Npy", rb"\x93NUMPY"),
    Kind("a .npz file", "Npz", rb"PK\x03\x04.{26}[^\0]{1,200}?\.npy"),
    Kind("a .pt file", "Pt", rb"PK\x03\x04.{26}[^\0]{1,200}?/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF"),
    Kind("a safetensors file", "Safetensors", rb'....\0{4}\{"'),
    Kind("a zip archive", None, rb"PK\x03\x04"),
    Kind("a gzip file", None, rb"\x1f\x8b\x08"),
)


def kind_of(data: bytes) -> Kind | None:
    head = data[:_HEAD_BYTES]
    return next((kind for kind in _KINDS if re.match(kind.signature, head, re.DOTALL)), None)


def unsupported(what: str, decoder: str) -> MisfitError:
    return MisfitError(
        f"it is {what}, which decoders.{decoder} does not support: "
        "convert the file, or give decode a function of your own that reads it"
    )


def refusal(data: bytes, decoder: str, problem: str) -> SampleError:
    """Return the error for bytes that `decoder` cannot read. `problem` is the message where they may be damaged."""
    if (kind := kind_of(data)) is None:
        return UnrecognisedError(problem)
    if kind.decoder == decoder:
        return SampleError(problem)
    if kind.decoder is None:
        return unsupported(kind.name, decoder)
    expected = _READS.get(decoder, f"what decoders.{decoder} reads")
    return MisfitError(f"it is {kind.name}, not {expected}: use decoders.{kind.decoder}()")
