"""Arrays that a thread uses again for each image.

glibc gets new blocks of this size from the kernel, and faulting them in can cost more than resizing the image does.
"""

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_VALUES = 2**20
_arrays = threading.local()


def scratch(use: str, dtype: type[np.generic], *shape: int) -> NDArray[Any]:
    """Return an uninitialised array, which is valid until this thread asks for another with the same `use`."""
    if math.prod(shape) > _MAX_VALUES:
        return np.empty(shape, dtype)
    if not hasattr(_arrays, use):
        setattr(_arrays, use, np.empty(_MAX_VALUES, dtype))
    return np.ndarray(shape, dtype, getattr(_arrays, use))
