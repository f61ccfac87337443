"""Writers of small record files."""

import io
import json
import struct
import zipfile

import google_crc32c


def _checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_of(payloads):
    lengths = [struct.pack("<Q", len(data)) for data in payloads]
    return b"".join(n + _checksum(n) + data + _checksum(data) for n, data in zip(lengths, payloads, strict=True))


def idx_of(payloads):
    """As DALI's `tfrecord2idx` writes it."""
    lines, at = [], 0
    for data in payloads:
        lines.append(f"{at} {len(data) + 16}\n")
        at += len(data) + 16
    return "".join(lines).encode()


def jsonl_of(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def zip_of(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
