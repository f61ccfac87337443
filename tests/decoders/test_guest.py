"""Importing tiercache and decoding images leave the settings of the user's process alone."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from tiercache import decoders
from tiercache._decoders.images import shortcut

PROGRAM = """
import ctypes, io, json, os
import cv2, numpy as np, PIL.Image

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

cv2.setNumThreads(3)
from tiercache import decoders
decoders.Image(16)(file_of(24, 4))
found = {"is_mapped": is_mapped(6 << 20)}
threads = set(os.listdir("/proc/self/task"))
for side, size in [(300, 224), (400, 512), (1100, 700)]:
    for noise in (0, 20, 32, 44, 150):
        decoders.Image(size, flip=True)(file_of(side, noise))
found |= {"count": cv2.getNumThreads(), "started": len(set(os.listdir("/proc/self/task")) - threads)}
print(json.dumps(found))
"""


def test_decoding_neither_sets_nor_uses_the_threads_of_opencv_and_does_not_steer_glibc():
    found = json.loads(subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, check=True).stdout)
    assert found == {"count": 3, "started": 0, "is_mapped": True}


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_strips_leave_no_seams(channels):
    pixels = np.random.default_rng(0).integers(0, 256, (1100, 1060, channels), np.uint8)[5:, 7:]
    taps, border = np.array([0.1, 0.8, 0.1], np.float32), {"borderType": cv2.BORDER_REPLICATE}
    assert np.array_equal(shortcut._blurred(pixels, taps, taps), cv2.sepFilter2D(pixels, -1, taps, taps, **border))
    assert np.array_equal(shortcut._blurred_across(pixels, 0.6), cv2.GaussianBlur(pixels, (3, 1), 0.6, **border))
    assert cv2.absdiff(shortcut._sampled(pixels, 600, 700), cv2.resize(pixels, (700, 600))).max() <= 1


@pytest.mark.parametrize("options", [{"size": 20, "resize": 24}, {"size": 320}, {"resize": 24, "max_side": 40}])
def test_a_result_outlives_the_next_image(options):
    first, second = (cv2.imencode(".bmp", np.full((90, 90, 3), value, np.uint8))[1].tobytes() for value in (10, 200))
    decoder = decoders.Image(**options)
    results = [decoder(first), decoder(second)]
    assert [np.unique(result).tolist() for result in results] == [[10], [200]]
