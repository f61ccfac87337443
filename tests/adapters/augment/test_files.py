"""Fields that are left as bytes. Those that need torchvision use its CPU decoder, and skip without it."""

import io
import sys

import numpy as np
import pytest
import torch

import tiercache
from tests.adapters.augment.helpers import (
    awkward_files,
    file_of,
    furthest,
    jpeg_files,
    one_batch,
    photo_of,
    pillow_of,
    pixels_of,
)
from tiercache import ConfigError, SampleError, decoders
from tiercache_adapters.torch import Augment, Loader

CROP = Augment(24, dtype=torch.uint8)


@pytest.fixture
def torchvision():
    return pytest.importorskip("torchvision")


@pytest.fixture
def folder_of(node, store, prefix):
    def make(files):
        store.put_many({f"{prefix}class/{number}.jpg": data for number, data in enumerate(files)})
        return tiercache.dataset(prefix, format="imagefolder")

    return make


def assert_as_with_a_decoder(data, files):
    images = one_batch(data, CROP)["image"]
    for image, file in zip(images, files, strict=True):
        assert furthest(image, one_batch([{"image": file}], CROP, decode={"image": decoders.Image()})["image"][0]) <= 1


def test_other_files_than_ordinary_jpegs_are_decoded_on_the_cpu(folder_of):
    assert_as_with_a_decoder(folder_of(awkward_files()), awkward_files())


def test_jpegs_are_decoded_among_the_others(torchvision, folder_of):
    files = [*awkward_files()[:2], *jpeg_files(), *awkward_files()[2:]]
    assert_as_with_a_decoder(folder_of(files), files)


def test_a_jpeg_that_torchvision_refuses_goes_to_the_cpu(torchvision, monkeypatch):
    files, decode = jpeg_files(), torchvision.io.decode_jpeg

    def choosy(given, *arguments, **options):
        if any(len(tensor) == len(files[1]) for tensor in (given if isinstance(given, list) else [given])):
            raise RuntimeError("Unknown chroma subsampling")
        return decode(given, *arguments, **options)

    monkeypatch.setattr(torchvision.io, "decode_jpeg", choosy)
    assert_as_with_a_decoder([{"image": file} for file in files], files)


def test_without_torchvision_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.io", None)
    with pytest.raises(ConfigError, match=r"'image'.*pip install torchvision.*decoders\.Image"):
        one_batch([{"image": jpeg_files()[0]}], CROP)


def test_a_cut_file_is_named_or_skipped(folder_of):
    data = folder_of([awkward_files()[1], jpeg_files()[0][:-300]])
    with pytest.raises(SampleError, match=r"class/1\.jpg.*cut short"):
        one_batch(data, CROP)
    with pytest.raises(SampleError, match=r"class/1\.jpg.*cut short"):
        one_batch(data, CROP, transform=lambda sample: sample)
    loader = Loader(data, 2, augment={"image": CROP}, on_error="skip")
    (batch,) = loader
    assert batch["__valid__"].tolist() == [True, False]
    assert batch["image"][1].equal(batch["image"][0])
    assert loader.report()["skipped"] == 1


def test_a_masks_file_keeps_its_class_numbers():
    classes = pixels_of(0, 40, 50, 1)[0] % 21
    mask = pillow_of(classes)
    mask.putpalette(pixels_of(1, 1, 256).tobytes())
    sample = {"image": file_of(photo_of(0, 50, 40)), "mask": file_of(mask)}
    assert furthest(one_batch([sample], Augment(mask="mask"))["mask"], classes[np.newaxis, np.newaxis]) == 0


def test_files_of_several_sizes_need_a_size():
    with pytest.raises(SampleError, match="give its Augment a size"):
        one_batch([{"image": file} for file in awkward_files()], Augment())


def test_arrays_in_a_store_are_augmented(node, store, prefix):
    file, images = io.BytesIO(), np.stack([pixels_of(n, 8, 9).transpose(1, 2, 0) for n in range(4)])
    with pytest.importorskip("h5py").File(file, "w") as arrays:
        arrays["image"] = images
    store.put(f"{prefix}images.h5", file.getvalue())
    batch = one_batch(tiercache.dataset(prefix, format="hdf5"), Augment(dtype=torch.uint8))
    assert furthest(batch["image"], images.transpose(0, 3, 1, 2)) == 0
