"""Decode, transform, collate, and bad samples."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import tiercache
from tests.loader.helpers import Own, indices, valid_indices
from tests.samples import image_of, payload, tar_of
from tiercache import ConfigError, SampleError, decoders
from tiercache._decoders.decoder import Decoder
from tiercache_adapters.torch import Loader


def test_bytes_come_in_order_with_keys_and_flags(files):
    loader = Loader(files, 16)
    batches = list(loader)
    assert len(loader) == len(batches) == 4
    assert indices(batches) == [list(range(first, min(first + 16, 50))) for first in range(0, 50, 16)]
    for batch in batches:
        assert batch["data"] == [payload(key, 100) for key in batch["__key__"]]
        assert type(batch["data"][0]) is bytes
        assert batch["__valid__"].all()
    assert [len(batch["data"]) for batch in Loader(files, 16, drop_last=True)] == [16] * 3


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_batches_are_the_users_to_keep_and_to_change(tokens, shuffle):
    loader, kept = Loader(tokens, 64, shuffle=shuffle), []
    for _ in range(2):
        for batch in loader:
            batch["tokens"] += 1
            kept.append(batch)
    loader.close()
    assert sorted(valid_indices(kept)) == sorted(2 * list(range(5000)))
    for batch in kept:
        assert batch["tokens"].dtype == torch.int32
        assert batch["tokens"].equal(batch["__index__"][:, None] * 4 + torch.arange(1, 5))


def test_images_are_decoded_into_one_tensor(images):
    decoder = decoders.Image(16)
    for batch in list(Loader(images, 8, shuffle=True, decode={"image": decoder})):
        samples = [images[index] for index in batch["__index__"]]
        assert (batch["image"].dtype, batch["label"].dtype) == (torch.uint8, torch.int64)
        assert np.array_equal(batch["image"], [decoder(sample["image"]) for sample in samples])
        assert batch["label"].tolist() == [sample["label"] for sample in samples]


def test_odd_images_give_three_channels(node, store, prefix):
    for mode, format in [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "PNG"), ("RGBA", "PNG")]:
        Image.open(io.BytesIO(image_of(1))).convert(mode).save(file := io.BytesIO(), format)
        store.put(f"{prefix}a/{mode}.JPEG", file.getvalue())
    (batch,) = Loader(tiercache.dataset(prefix, format="imagefolder"), 4, decode={"image": decoders.Image(8)})
    assert batch["image"].shape == (4, 3, 8, 8)


def test_the_transform_sees_decoded_fields_and_its_values_are_collated(shards):
    def transform(sample):
        number = sample["cls"]
        return {"n": number, "half": number / 2, "array": np.full(2, number), "tensor": torch.ones(3), "text": "x"}

    batch = next(iter(Loader(shards, 20, decode={"cls": int}, transform=transform)))
    assert batch["n"].tolist() == [0] * 17 + [1, 2, 2]
    assert batch["half"].equal(batch["n"].double() / 2)
    assert (batch["array"].shape, batch["tensor"].shape, batch["text"]) == ((20, 2), (20, 3), ["x"] * 20)
    assert batch["__key__"] == shards.keys[:20]


def test_tuples_unpack_and_still_have_flags(images):
    batch = next(iter(Loader(images, 4, transform=lambda sample: (len(sample["image"]), sample["label"]))))
    sizes, labels = batch
    assert sizes.shape == labels.shape == batch["__valid__"].shape == (4,)


def test_collate_gets_the_samples_and_its_tensors_go_to_the_device(files):
    assert next(iter(Loader(files, 3, collate=list))) == [files[0], files[1], files[2]]
    loader = Loader(files, 3, device="meta", collate=lambda samples: {"x": [(torch.ones(len(samples)), "a")]})
    batch = next(iter(loader))
    assert batch["x"][0][0].is_meta
    assert batch["__valid__"].is_meta


@pytest.mark.parametrize("transform", [lambda s, generator: generator.random(), lambda s, *, rng: rng.random()])
def test_rng_depends_on_the_seed_the_epoch_and_the_sample_alone(files, transform):
    def draws(loader):
        return {i: x for b in loader for i, x in zip(b["__index__"].tolist(), b["x"], strict=True)}

    options = {"transform": transform, "collate": lambda samples: {"x": samples}}
    loader = Loader(files, 7, **options)
    first, second = draws(loader), draws(loader)
    assert first == draws(Loader(files, 16, shuffle="full", **options))
    assert len({*first.values(), *second.values(), *draws(Loader(files, 7, seed=1, **options)).values()}) == 150


def test_a_field_is_in_a_batch_only_if_one_of_its_samples_has_it(node, store, prefix):
    store.put(f"{prefix}a.tar", tar_of([*((f"{n:02d}.bin", b"x") for n in range(14)), ("13.txt", b"y")]))
    batches = list(Loader(tiercache.dataset(prefix), 2))
    assert [batch.get("txt") for batch in batches] == [None] * 6 + [[None, b"y"]]


def test_a_plain_list_loads_without_a_daemon():
    batches = list(Loader([{"x": n} for n in range(10)], 4, shuffle=True))
    assert [batch["x"].tolist() for batch in batches] == indices(batches)
    assert sorted(valid_indices(batches)) == list(range(10))


def test_arrays_of_several_shapes_name_their_field(files):
    with pytest.raises(SampleError, match=r"'data' has shapes.*collate"):
        list(Loader(files, 8, decode={"data": lambda data: np.zeros(data[0])}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": {"picture": len}}, "no field 'picture'"),
        ({"transform": lambda sample: None}, "returned None"),
        ({"transform": lambda sample: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_a_failing_sample_is_named(files, options, message):
    with pytest.raises(SampleError, match=f"00000.dat.*{message}"):
        list(Loader(files, 8, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"shuffle": "yes"},
        {"seed": None},
        {"steps": -1},
        {"decode": len},
        {"decode": {"data": None}},
        {"transform": 3},
        {"on_error": "ignore"},
        {"rank": 1},
        {"rank": 2, "world_size": 2},
        {"device": "abacus"},
        {"device": "cuda:99"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Loader([1, 2, 3], **{"batch_size": 2} | options)


def test_a_cut_image_raises_with_its_key_or_is_skipped(images, store, prefix, caplog):
    store.put_many({f"{prefix}cut/a/{n}.jpg": image_of(n, (200, 200))[: 900 if n == 5 else None] for n in range(8)})
    data, decode = tiercache.dataset(f"{prefix}cut/", format="imagefolder"), {"image": decoders.Image(16)}
    loader = Loader(data, 4, decode=decode)
    with pytest.raises(SampleError, match=r"a/5\.jpg"):
        list(loader)
    assert loader.state_dict()["position"] == 4
    loader = Loader(data, 4, decode=decode, on_error="skip")
    batch = list(loader)[1]
    assert batch["__valid__"].tolist() == [True, False, True, True]
    assert batch["image"][1].equal(batch["image"][0])
    assert (batch["__key__"][1], batch["__index__"][1], batch["label"].dtype) == ("a/4.jpg", 4, torch.int64)
    assert (loader.report()["skipped"], loader.report()["samples"]) == (1, 7)
    assert "a/5.jpg" in caplog.text


def test_skipping_covers_transforms_repeats_and_keeps_ranks_even(files):
    def transform(sample):
        assert int(sample["__key__"][:5]) % 3
        return sample

    def run(rank):
        return list(Loader(files, 4, shuffle=True, transform=transform, on_error="skip", rank=rank, world_size=3))

    ranks = [run(rank) for rank in range(3)]
    assert len({tuple(len(batch["data"]) for batch in batches) for batches in ranks}) == 1
    assert sorted(i for batches in ranks for i in valid_indices(batches)) == [i for i in range(50) if i % 3]
    assert indices(run(1)) == indices(ranks[1])


def test_a_wholly_bad_batch_is_filled_from_elsewhere(files):
    bad = [files[index]["data"] for index in range(8)]
    batch = next(iter(Loader(files, 8, decode={"data": lambda data: 1 // (data not in bad)}, on_error="skip")))
    assert not batch["__valid__"].any()
    assert batch["data"].tolist() == [1] * 8
    assert batch["__key__"] == [files.keys[index] for index in batch["__index__"]]


@pytest.mark.parametrize("good_every", [2, 10**6])
def test_skipping_has_a_cap(tokens, good_every):
    def transform(sample):
        assert sample["tokens"][0] // 4 % good_every == 1
        return sample

    with pytest.raises(SampleError, match="too many samples are bad"):
        list(Loader(tokens, 50, transform=transform, on_error="skip"))


def test_the_stores_errors_are_never_skipped(files, store, prefix):
    store.delete(f"{prefix}files/00020.dat")
    with pytest.raises(tiercache.StoreError, match=r"00020\.dat"):
        list(Loader(files, 8, on_error="skip"))


def test_a_sample_whose_reads_fail_is_skipped_in_its_turn(files, prefix):
    class Broken(Own):
        def reads(self, index):
            return super().reads(index if index != 20 else 1000)

        def __getitem__(self, index):
            return {"data": self.cache.read_many(self.reads(index))}

    assert valid_indices(Loader(Broken(prefix), 8, on_error="skip")) == [i for i in range(50) if i != 20]


def test_a_decoder_with_a_layout_need_not_fill_the_batch_itself(files):
    class Head(Decoder):
        def layout(self):
            return (2,), np.dtype(np.uint8)

        def decode(self, data, seed, out=None):
            return np.frombuffer(data[:2], np.uint8)

    batch = next(iter(Loader(files, 4, decode={"data": Head()})))
    assert batch["data"].tolist() == [list(files[index]["data"][:2]) for index in range(4)]
