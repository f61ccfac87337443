"""Torchvision's transforms after `decoders.Image`."""

import io
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import tiercache
from tests.samples import image_of, tar_of
from tiercache import ConfigError, SampleError
from tiercache.decoders import Image, Json, Npy
from tiercache_adapters import numpy
from tiercache_adapters.torch import Loader

CLASSES = np.arange(40 * 48).reshape(40, 48).astype(np.uint8) % 21
IMAGES = torch.stack([Image(output="tensor")(image_of(number)) for number in range(4)])
NORMAL = ([0.5] * 3, [0.25] * 3)


def npy_of(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture
def data(node, store, prefix):
    PIL.Image.fromarray(CLASSES).save(mask := io.BytesIO(), "PNG")
    same = {"png": mask.getvalue(), "cls": b"7", "ids": npy_of(np.eye(3, dtype=int)), "npy": npy_of(CLASSES)}
    members = [(f"{n}.{name}", value) for n in range(4) for name, value in ({"jpg": image_of(n)} | same).items()]
    store.put(f"{prefix}0.tar", tar_of(members))
    return tiercache.dataset(prefix)


def batch_of(data, transform, decode=None, loader=Loader, **options):
    decode = {"ids": Npy(), "cls": Json(), "jpg": Image()} | (decode or {})
    with loader(data, 4, decode=decode, transform=transform, **options) as batches:
        (batch,) = batches
    assert (batch["__key__"], batch["cls"].tolist()) == (list("0123"), [7] * 4)
    assert batch["ids"].tolist() == [np.eye(3).tolist()] * 4
    return batch


FLIPPED_AND_NORMALISED = {
    "v2": [v2.ToImage(), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMAL)],
    "v2 ToTensor": [v2.RandomHorizontalFlip(1), v2.ToTensor(), v2.Normalize(*NORMAL)],
    "v1": [v1.RandomHorizontalFlip(1), v1.ConvertImageDtype(torch.float32), v1.Normalize(*NORMAL)],
    "v1 ToTensor": [v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(*NORMAL)],
    "v1 ToPILImage": [v1.ToPILImage(), v1.RandomHorizontalFlip(1), v1.ToTensor(), v1.Normalize(*NORMAL)],
    "with functions": [v2.RandomHorizontalFlip(1), v2.Lambda(lambda x: x / 255), lambda x: (x - 0.5) * 4],
}


@pytest.mark.parametrize("name", FLIPPED_AND_NORMALISED)
@pytest.mark.parametrize("compose", [v1.Compose, v2.Compose])
def test_a_pipeline_acts_on_the_image_alone(data, name, compose):
    images = batch_of(data, compose(FLIPPED_AND_NORMALISED[name]))["jpg"]
    assert type(images) is torch.Tensor
    torch.testing.assert_close(images, (IMAGES.flip(-1) / 255 - 0.5) * 4)


@pytest.mark.parametrize("transform", [v1.RandomVerticalFlip(1), torch.nn.Sequential(v2.RandomVerticalFlip(1))])
@pytest.mark.parametrize("options", [{}, {"processes": 1}, {"loader": numpy.Loader}])
def test_every_loader_applies_it(data, transform, options):
    for decoder in (Image(), Image(cache=True), Image(cache=True), Image(output="tensor")):
        assert np.array_equal(batch_of(data, transform, {"jpg": decoder}, **options)["jpg"], IMAGES.flip(-2))


def test_masks_and_boxes_move_with_the_image_and_keep_their_values(data):
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomInvert(1), v2.ToDtype(torch.float32, scale=True)])
    decode = {
        "png": Image(mode="P"),
        "npy": lambda _: tv_tensors.BoundingBoxes([[0, 0, 8, 9]], format="XYXY", canvas_size=(40, 48)),
    }
    batch = batch_of(data, transform, decode)
    torch.testing.assert_close(batch["jpg"], 1 - IMAGES.flip(-1) / 255)
    assert (batch["png"].numpy() == CLASSES[:, ::-1]).all()
    assert batch["npy"].tolist() == [[[40, 0, 48, 9]]] * 4


def test_a_mask_that_would_be_left_behind_is_refused(data):
    with pytest.raises(ConfigError, match="import v2"):
        batch_of(data, v1.RandomHorizontalFlip(), {"png": Image(mode="P")})
    with pytest.raises(SampleError, match=r"tv_tensors\.Mask"):
        batch_of(data, v2.RandomHorizontalFlip(), {"npy": Npy()})


def test_random_choices_follow_from_the_seed_and_leave_the_global_generator(data):
    steps = [v2.RandomResizedCrop(16), v2.ColorJitter(0.5), v2.RandAugment(), v2.RandomErasing(1, value="random")]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()])
    before, first = torch.get_rng_state(), batch_of(data, transform)["jpg"]
    assert torch.get_rng_state().equal(before)
    torch.testing.assert_close(batch_of(data, transform, processes=2)["jpg"], first)
    assert not batch_of(data, transform, seed=1)["jpg"].equal(first)
    copy = pickle.loads(pickle.dumps(Loader(data, 4, decode={"jpg": Image()}, transform=transform)))
    assert [batch["jpg"].equal(first) for _ in range(2) for batch in copy] == [True, False]


def test_a_compose_of_the_users_own_functions_still_gets_the_sample(data):
    def own(sample):
        assert type(sample["jpg"]) is np.ndarray
        return sample

    assert batch_of(data, v1.Compose([own, v1.Lambda(own)]))["jpg"].equal(IMAGES)


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("step", [v2.Compose([v2.RandomHorizontalFlip(1)]), v2.ToImage(), v1.ToTensor()])
def test_a_function_that_gives_torchvision_an_array_is_told_what_to_write(data, step, processes):
    with pytest.raises(SampleError, match='output="tensor"'):
        batch_of(data, lambda sample: sample | {"jpg": step(sample["jpg"])}, on_error="skip", processes=processes)


def test_a_function_may_use_torchvision_on_tensors_and_on_its_own_arrays(data):
    flip = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)])
    for decoder in (Image(output="tensor"), Image(output="pil"), lambda file: Image()(file).transpose(1, 2, 0)):
        batch = batch_of(data, lambda sample: sample | {"jpg": flip(sample["jpg"])}, {"jpg": decoder})
        assert batch["jpg"].equal(IMAGES.flip(-1))


def test_a_collate_that_gives_torchvision_arrays_is_told_what_to_write(data):
    flip = v2.RandomHorizontalFlip(1)
    with pytest.raises(SampleError, match=r'does nothing to a NumPy array.*output="tensor"'):
        list(Loader(data, 4, decode={"jpg": Image()}, collate=lambda samples: [flip(s["jpg"]) for s in samples]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda image: (torch.tensor(7), image), "first tensor for the image"),
        (lambda image: (image, image[:1].clone()), "not the others of its size"),
        (lambda image: (image, image[0].numpy()), "not the others of its size"),
    ],
)
def test_tensors_that_torchvision_would_pass_over_are_refused(data, arguments, message):
    flip = v2.RandomHorizontalFlip(1)
    with pytest.raises(SampleError, match=f"{message}.*tv_tensors.Mask"):
        batch_of(data, lambda sample: flip(*arguments(sample["jpg"])), {"jpg": Image(output="tensor")})


def test_a_function_may_give_torchvision_a_marked_mask_and_a_label(data):
    def both(sample):
        mask = tv_tensors.Mask(sample["jpg"][:1])
        image, mask, _ = v2.RandomHorizontalFlip(1)(sample["jpg"], mask, torch.tensor(7))
        return sample | {"jpg": image, "png": mask}

    batch = batch_of(data, both, {"jpg": Image(output="tensor")})
    assert batch["jpg"].equal(IMAGES.flip(-1))
    assert batch["png"].equal(IMAGES[:, :1].flip(-1))


def test_a_transform_with_no_decoded_image_is_refused(data):
    with pytest.raises(SampleError, match=r"does nothing to the bytes of a file.*decoders\.Image"):
        list(Loader(data, 4, transform=v2.RandomHorizontalFlip()))


def test_each_view_gets_choices_of_its_own_and_its_mask_follows(data):
    decode = {"jpg": Image(views=8), "png": Image(views=8, mode="P")}
    batch = batch_of(data, v2.RandomHorizontalFlip(), decode)
    flips = [
        [not torch.equal(view, image) for view in views] for views, image in zip(batch["jpg"], IMAGES, strict=True)
    ]
    assert sum(len(set(sample)) == 2 for sample in flips) >= 3
    assert (batch["png"][:, :, 0, 0, 0] != 0).tolist() == flips
    with pytest.raises(ConfigError, match="same views"):
        batch_of(data, v2.RandomHorizontalFlip(), decode | {"png": Image(mode="P")})
