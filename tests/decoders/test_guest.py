"""Importing tiercache and decoding images leave the settings of the user's process alone."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.decoders.test_image_decoder import saved
from tiercache import decoders

PROGRAM = """
import ctypes, io, json, os
import numpy as np, PIL.Image

class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("arena", "ordblks", "smblks", "hblks", *"abcdef")]

def is_mapped(size_bytes):
    libc = ctypes.CDLL(None)
    libc.mallinfo.restype = Mallinfo
    before = libc.mallinfo().hblks
    libc.malloc(size_bytes)
    return libc.mallinfo().hblks > before

def file_of(side, noise):
    pixels = np.random.default_rng(0).integers(100, 101 + noise, (side, side, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()

from tiercache import decoders
decoders.Image(16)(file_of(24, 4))
found = {"is_mapped": is_mapped(6 << 20)}
threads = set(os.listdir("/proc/self/task"))
decoders.Image(700, flip=True)(file_of(1100, 150))
found |= {"started": len(set(os.listdir("/proc/self/task")) - threads)}
print(json.dumps(found))
"""


def test_decoding_starts_no_threads_and_does_not_steer_glibc():
    found = json.loads(subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, check=True).stdout)
    assert found == {"started": 0, "is_mapped": True}


@pytest.mark.parametrize("options", [{"size": 20, "resize": 24}, {"size": 320}, {"resize": 24, "max_side": 40}])
def test_a_result_outlives_the_next_image(options):
    first, second = (saved(np.full((90, 90, 3), value, np.uint8), "BMP") for value in (10, 200))
    decoder = decoders.Image(**options)
    results = [decoder(first), decoder(second)]
    assert [np.unique(result).tolist() for result in results] == [[10], [200]]
