"""The demo: a small model learns shapes from images in an embedded S3 server."""

import contextlib
import io
import os
import random
import tempfile
from collections.abc import Iterator

import torch
from PIL import Image, ImageDraw
from torch import nn

import tiercache
from tiercache import decoders
from tiercache._base.identity import is_store_variable
from tiercache._cli.demo.store import EmbeddedStore
from tiercache_adapters.torch import Loader

_SHAPES = ("disc", "ring", "square", "stripe")
_IMAGES_A_CLASS = 400
_LATENCY_SECONDS = 0.03


def _picture(shape: str, rng: random.Random) -> bytes:
    image = Image.new("RGB", (128, 128), tuple(rng.randrange(90) for _ in range(3)))
    draw, colour = ImageDraw.Draw(image), tuple(rng.randrange(140, 256) for _ in range(3))
    x, y, radius = rng.randrange(52, 76), rng.randrange(52, 76), rng.randrange(28, 44)
    height = radius // 4 if shape == "stripe" else radius
    paint = draw.ellipse if shape in ("disc", "ring") else draw.rectangle
    paint((x - radius, y - height, x + radius, y + height), None if shape == "ring" else colour, colour, 8)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def _model() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(_SHAPES)))


@contextlib.contextmanager
def _own_cache(endpoint: str) -> Iterator[tiercache.Cache]:
    """Start a daemon that shares nothing with the user's: no settings, credentials or ledger."""
    for name in [name for name in os.environ if is_store_variable(name) or name.startswith("TIERCACHE_")]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, TIERCACHE_CONFIG=os.devnull)
    with tempfile.TemporaryDirectory(prefix="tiercache-demo-") as directory:
        limits = {"ram_limit": "256MiB", "disk_limit": "256MiB", "idle_seconds": 10}
        cache = tiercache.connect(dir=directory, endpoint_url=endpoint, no_sign_request=True, prices="s3", **limits)  # type: ignore[arg-type]
        try:
            yield cache
        finally:
            cache.client.stop_daemon()


def _train(data: tiercache.Dataset, epochs: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = _model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    crop = decoders.Image(48, crop="random", scale=(0.7, 1.0), flip=True)
    with Loader(data, 64, shuffle=True, decode={"image": crop}, device=device, rank=0, world_size=1) as loader:
        for _ in range(epochs):
            right = 0
            for batch in loader:
                scores = model(batch["image"] / 255)
                optimizer.zero_grad()
                torch.autograd.backward(nn.functional.cross_entropy(scores, batch["label"]))
                optimizer.step()
                right += int((scores.argmax(1) == batch["label"]).sum())
            print(f"\n{loader.report()}\n  accuracy    {right / len(data):.0%}")


def run(epochs: int) -> None:
    rng = random.Random(0)
    with EmbeddedStore(latency_seconds=_LATENCY_SECONDS) as store, _own_cache(store.endpoint) as cache:
        for shape in _SHAPES:
            for number in range(_IMAGES_A_CLASS):
                store.put("demo", f"shapes/{shape}/{number:04d}.jpg", _picture(shape, rng))
        data = tiercache.dataset("s3://demo/shapes/", format="imagefolder", cache=cache)
        print(
            f"Training on {len(data):,} images in s3://demo/shapes/, "
            f"which answers in {_LATENCY_SECONDS * 1000:.0f} ms and is priced as S3 Standard."
        )
        _train(data, epochs)
