"""Which part of an image becomes the result, with torchvision's rules and rounding.

Choices follow from the seed and the image's size alone, so an image and its mask agree, and a
resumed job sees the same crops whatever versions of other libraries it has.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

Pair = tuple[int, int]

_MASK = 2**64 - 1
_MIN_RATIO, _MAX_RATIO = 3 / 4, 4 / 3
_TRIES = 10
_RADIUS = {"nearest": 1, "bilinear": 1, "bicubic": 2}


class Draws:
    """The splitmix64 sequence of a seed."""

    def __init__(self, seed: int) -> None:
        self._state = int(seed)

    def bits(self) -> int:
        value = self._state = (self._state + 0x9E3779B97F4A7C15) & _MASK
        value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
        return value ^ (value >> 31)

    def below(self, limit: int) -> int:
        return (self.bits() * limit) >> 64

    def uniform(self, low: float, high: float) -> float:
        return low + (high - low) * ((self.bits() >> 11) / 2**53)


class Window(NamedTuple):
    """Along one axis, the pixels that a result depends on. Its pixel i covers them from `first + edge + i * ratio`."""

    first: int
    end: int
    edge: float
    ratio: float


class Span(NamedTuple):
    """Along one axis: cut `length` pixels at `start`, resize to `resized`, and keep `kept` at `offset`."""

    start: int
    length: int
    resized: int
    offset: int
    kept: int

    def window(self, radius: int, shrink: int) -> Window:
        start, length, resized, offset, kept = self
        low, high, ratio = start / shrink, (start + length) / shrink, length / resized / shrink
        edge, margin = low + offset * ratio, radius * max(ratio, 1) - ratio / 2
        first = int(max(edge - margin, low))
        return Window(first, math.ceil(min(edge + kept * ratio + margin, high)), edge - first, ratio)


class View(NamedTuple):
    """The choices for one sample."""

    rows: Span
    columns: Span
    mirrored: bool

    def cut(self, interpolation: str, shrink: int = 1) -> "Cut":
        """Return the view with its windows, in the image at 1/`shrink` of its size."""
        radius = _RADIUS[interpolation]
        return Cut(self, self.rows.window(radius, shrink), self.columns.window(radius, shrink))


class Cut(NamedTuple):
    view: View
    rows: Window
    columns: Window

    def of(self, pixels: NDArray[Any], top: int, left: int) -> NDArray[Any]:
        """Return the windows' part of `pixels`, which start at this row and column of the image."""
        _, rows, columns = self
        return pixels[rows.first - top : rows.end - top, columns.first - left : columns.end - left]


class Form(NamedTuple):
    """The options that shape an image's pixels before a view is taken of them."""

    mode: str | None
    is_nearest: bool
    max_side: int | None
    exif: bool = False
    dtype: str = "uint8"

    @property
    def keeps_indices(self) -> bool:
        """Whether a palette's indices are the values, and not its colours."""
        return self.is_nearest and self.mode != "RGB"

    def sides(self, height: int, width: int) -> Pair:
        longest = max(height, width)
        if self.max_side is None or longest <= self.max_side:
            return height, width
        return max(1, round(height * self.max_side / longest)), max(1, round(width * self.max_side / longest))


@dataclass(frozen=True)
class Geometry:
    """The options that decide a view. Pairs are (height, width)."""

    size: Pair | None
    random: bool
    resize: int | Pair | None
    scale: tuple[float, float]
    flip: bool

    def view(self, height: int, width: int, seed: int) -> View:
        """The view of one image. It keeps less than `size` only where `resize` leaves too little."""
        draws = Draws(seed)
        # Always drawn, so that turning `flip` on does not move the crops.
        mirrored = draws.below(2) == 1 and self.flip
        if self.size and self.random and self.resize is None:
            top, left, rows, columns = self._random_box(height, width, draws)
            high, wide = self.size
            return View(Span(top, rows, high, 0, high), Span(left, columns, wide, 0, wide), mirrored)
        resized = self._resized(height, width)
        size = self.size or resized
        return View(
            self._window(height, resized[0], size[0], draws),
            self._window(width, resized[1], size[1], draws),
            mirrored,
        )

    def least(self, height: int, width: int) -> tuple[float, float]:
        """Return the least ratio by which any seed's view reduces an image, and the least share that one keeps."""
        if self.size and self.random and self.resize is None:
            side = min(math.sqrt(height * width * self.scale[0] * _MIN_RATIO), height, width)
            return side / max(self.size), side * side / (height * width)
        rows, columns, _ = self.view(height, width, 0)
        share = rows.kept * columns.kept / (rows.resized * columns.resized)
        return min(height / rows.resized, width / columns.resized), share

    def _resized(self, height: int, width: int) -> Pair:
        if isinstance(self.resize, tuple):
            return self.resize
        cover = self.size if self.resize is None else (self.resize, self.resize)
        if cover is None:
            return height, width
        high, wide = cover
        if high * width >= wide * height:
            return high, high * width // height
        return wide * height // width, wide

    def _window(self, length: int, resized: int, size: int, draws: Draws) -> Span:
        excess = max(resized - size, 0)
        offset = draws.below(excess + 1) if self.random else round(excess / 2)
        return Span(0, length, resized, offset, resized - excess)

    def _random_box(self, height: int, width: int, draws: Draws) -> tuple[int, int, int, int]:
        """RandomResizedCrop's top, left, height and width."""
        for _ in range(_TRIES):
            area = height * width * draws.uniform(*self.scale)
            ratio = math.exp(draws.uniform(math.log(_MIN_RATIO), math.log(_MAX_RATIO)))
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return draws.below(height - rows + 1), draws.below(width - columns + 1), rows, columns
        rows, columns = height, width
        if width / height < _MIN_RATIO:
            rows = round(width / _MIN_RATIO)
        elif width / height > _MAX_RATIO:
            columns = round(height * _MAX_RATIO)
        return (height - rows) // 2, (width - columns) // 2, rows, columns
