"""Deterministic data sets for benchmarks.

Each generator owns the directory it is given, and reuses an earlier result made with the same arguments.
What marks a result as complete lies beside it, so that a directory holds nothing but its data set.
"""

import io
import os
import tarfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_CLASSES = 10
_SHAPES = [(500, 375)] * 5 + [(500, 333)] * 2 + [(375, 500)] * 2 + [(500, 400)]
_QUALITIES = (85, 90, 90, 92, 95, 96)
_SCENES, _SCENE_PIXELS = 16, 1024
_VOCABULARY = 50_257

Writer = Callable[[Path], object]


def jpegs(directory: str | Path, count: int = 6000) -> Path:
    """Makes `directory` an ImageFolder tree of distinct baseline 4:2:0 JPEGs, shaped like ImageNet's."""
    directory = Path(directory)
    scenes: dict[int, Image.Image] = {}

    def write(path: Path, number: int) -> None:
        # Painting a scene costs as much as a hundred encodings, so images are cut from a few large ones.
        rng = np.random.default_rng([1, number])
        scene = int(rng.integers(_SCENES))
        if scene not in scenes:
            scenes[scene] = _scene(np.random.default_rng([2, scene]))
        _photograph(scenes[scene], rng).save(path, "JPEG", quality=int(rng.choice(_QUALITIES)), subsampling=2)

    writers = {
        directory / f"class{number % _CLASSES:02}/{number:07}.jpg": lambda path, n=number: write(path, n)
        for number in range(count)
    }
    _make(directory, f"jpegs {count}", writers, "class??/[0-9]*.jpg")
    return directory


def large_jpegs(directory: str | Path, count: int = 300) -> Path:
    """Makes `directory` an ImageFolder tree of distinct JPEGs of 1800 by 1200 pixels and about 500 KB.

    Each is a mosaic of scenes, enlarged by half, since a camera's pixels are finer than its lens resolves.
    """
    directory = Path(directory)
    mosaics: list[Image.Image] = []

    def write(path: Path, number: int) -> None:
        if not mosaics:
            scenes = [np.asarray(_scene(np.random.default_rng([2, scene]))) for scene in range(4)]
            mosaic = Image.fromarray(np.vstack([np.hstack(scenes[:2]), np.hstack(scenes[2:])]))
            mosaics.append(mosaic.resize((3 * _SCENE_PIXELS,) * 2, Image.Resampling.BICUBIC))
        rng = np.random.default_rng([5, number])
        left, top = (int(rng.integers(3 * _SCENE_PIXELS - side)) for side in (1800, 1200))
        image = mosaics[0].crop((left, top, left + 1800, top + 1200))
        image.save(path, "JPEG", quality=int(rng.choice((75, 80, 85, 90))), subsampling=2)

    writers = {
        directory / f"class{number % _CLASSES:02}/{number:07}.jpg": lambda path, n=number: write(path, n)
        for number in range(count)
    }
    _make(directory, f"large jpegs {count}", writers, "class??/[0-9]*.jpg")
    return directory


def shards(directory: str | Path, images_directory: str | Path, samples_per_shard: int = 500) -> list[Path]:
    """WebDataset tars (`.jpg` and `.cls`) of an ImageFolder tree, with its classes mixed in each."""
    images = sorted(Path(images_directory).glob("*/*.jpg"), key=lambda path: (path.name, path))
    if not images:
        raise FileNotFoundError(f"{images_directory} has no CLASS/NAME.jpg files: make them with jpegs()")
    labels = {folder: label for label, folder in enumerate(sorted({image.parent for image in images}))}

    def members(start: int) -> Iterable[tuple[str, bytes]]:
        for number, image in enumerate(images[start : start + samples_per_shard], start):
            yield f"{number:07}.jpg", image.read_bytes()
            yield f"{number:07}.cls", b"%d" % labels[image.parent]

    writers = {
        Path(directory, f"shard-{number:06}.tar"): lambda path, start=start: _tar(path, members(start))
        for number, start in enumerate(range(0, len(images), samples_per_shard))
    }
    recipe = f"shards {samples_per_shard} {len(images)} {sum(image.stat().st_size for image in images)}"
    return _make(Path(directory), recipe, writers, "shard-[0-9]*.tar")


def tokens(directory: str | Path, total_bytes: int = 512 << 20, files: int = 8) -> list[Path]:
    """Files of little-endian uint16 tokens, equal in size: `total_bytes` is rounded down to allow that."""
    count, step = total_bytes // files // 2, 1 << 22

    def write(path: Path, number: int) -> None:
        rng = np.random.default_rng([3, number])
        with path.open("wb") as file:
            for start in range(0, count, step):
                file.write(rng.integers(_VOCABULARY, size=min(step, count - start), dtype="<u2").data)

    writers = {
        Path(directory, f"tokens-{number:04}.bin"): lambda path, n=number: write(path, n) for number in range(files)
    }
    return _make(Path(directory), f"tokens {total_bytes} {files}", writers, "tokens-[0-9]*.bin")


def blob_shard(path: str | Path, samples: int, sample_bytes: int) -> Path:
    """One tar of random `.bin` members."""
    path, rng = Path(path), np.random.default_rng(4)
    members = ((f"{number:07}.bin", rng.bytes(sample_bytes)) for number in range(samples))
    _make(path, f"blobs {samples} {sample_bytes}", {path: lambda path: _tar(path, members)})
    return path


def _make(result: Path, recipe: str, writers: Mapping[Path, Writer], pattern: str = "") -> list[Path]:
    """Writes every file unless `recipe` was last completed here, first removing matches of `pattern`."""
    result = Path(os.path.abspath(result))
    stamp = result.with_name(f".{result.name}.complete")
    if not (stamp.exists() and stamp.read_text() == recipe and all(path.exists() for path in writers)):
        stamp.unlink(missing_ok=True)
        for stale in list(result.glob(pattern)) if pattern else ():
            stale.unlink()
        for path, write in writers.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
        stamp.write_text(recipe)
    return list(writers)


def _tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def _noise(rng: np.random.Generator, slope: float) -> np.ndarray:
    """A field of unit variance whose amplitude falls as frequency to the power of `slope`."""
    frequency = np.hypot(np.fft.fftfreq(_SCENE_PIXELS)[:, None], np.fft.rfftfreq(_SCENE_PIXELS))
    frequency[0, 0] = np.inf
    real, imaginary = rng.standard_normal((2, *frequency.shape), dtype=np.float32)
    field = np.fft.irfft2((real + 1j * imaginary) * frequency.astype(np.float32) ** -slope)
    return (field / field.std())[..., None]


def _scene(rng: np.random.Generator) -> Image.Image:
    """Overlapping shapes of every scale (the "dead leaves" model), each with its own depth of 1/f texture."""
    canvas = Image.new("RGBA", (_SCENE_PIXELS, _SCENE_PIXELS), (128, 128, 128, 100))
    draw = ImageDraw.Draw(canvas)
    for radius in np.sort(np.minimum(5 * rng.uniform(size=1500) ** -0.7, 300))[::-1]:
        corners = rng.uniform(0, _SCENE_PIXELS, 2) + radius * rng.normal(size=(4, 2))
        colour = np.clip(rng.uniform(40, 215) + rng.normal(0, 18, 3), 0, 255).astype(int)
        draw.polygon(corners.ravel().tolist(), fill=(*colour.tolist(), int(rng.uniform(20, 255))))
    pixels = np.asarray(canvas, dtype=np.float32)
    texture = _noise(rng, 1.0) * pixels[..., 3:] * rng.uniform(0.1, 0.24)
    tint = _noise(rng, 1.2) * rng.normal(0, 10, 3)
    return Image.fromarray(np.clip(pixels[..., :3] + texture + tint, 0, 255).astype(np.uint8))


def _photograph(scene: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A crop of a scene, with a subject of its own drawn in so that no two are alike."""
    width, height = _SHAPES[rng.integers(len(_SHAPES))]
    left, top = (int(rng.integers(_SCENE_PIXELS - side)) for side in (width, height))
    image = scene.crop((left, top, left + width, top + height))
    corners = rng.uniform(0, 1, (3, 2)) * (width, height)
    colour = (*rng.integers(256, size=3).tolist(), 110)
    ImageDraw.Draw(image, "RGBA").polygon(corners.ravel().tolist(), fill=colour)
    return image
