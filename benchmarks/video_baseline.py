"""PyAV in a stock DataLoader. As a program it reads over s3fs, in an environment that has that, and prints its time."""

import json
import math
import random
import sys
import time
import warnings

import av
import numpy as np
import torch

FRAMES, RATE, SIDE, BATCH_SIZE = 16, 30, 224, 4


class PyAvClips:
    """Each of `clips` is a path or an S3 URL, and a first frame. It seeks, decodes, and takes one random crop."""

    def __init__(self, clips):
        self.clips = clips

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        source, first = self.clips[index]
        if source.startswith("s3://"):
            import s3fs

            source = s3fs.S3FileSystem().open(source)
        pictures, converter = [], av.video.reformatter.VideoReformatter()
        with av.open(source) as file:
            stream = file.streams.video[0]
            stream.thread_count = 1
            file.seek(round(first / RATE / stream.time_base), stream=stream)
            top, left, rows, columns = _random_box(stream.height, stream.width)
            for frame in file.decode(stream):
                if round(frame.time * RATE) >= first:
                    pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
                    pictures.append(pixels[top : top + rows, left : left + columns])
                if len(pictures) == FRAMES:
                    break
        clip = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)
        clip = torch.nn.functional.interpolate(clip, (SIDE, SIDE), mode="bilinear", antialias=True)
        return clip.flip(-1) if random.random() < 0.5 else clip


def _random_box(height, width):
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        columns, rows = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if columns <= width and rows <= height:
            return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns
    return 0, 0, height, width


if __name__ == "__main__":
    import s3fs  # noqa: F401  # before the clock starts, and before the workers fork

    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = torch.utils.data.DataLoader(
        PyAvClips(json.load(sys.stdin)), BATCH_SIZE, True, num_workers=int(sys.argv[1])
    )
    started = time.perf_counter()
    for _ in loader:
        pass
    print(time.perf_counter() - started)
