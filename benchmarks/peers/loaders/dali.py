"""DALI on the CPU, with `workers` threads, on local files. It decodes only the part of an image that it crops."""

from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from benchmarks.harness import Epochs

_ANTIALIASED = {"interp_type": types.INTERP_TRIANGULAR, "size": (224, 224)}


@pipeline_def
def _pipeline(directory, is_random):
    files, _ = fn.readers.file(file_root=str(directory), shuffle_after_epoch=True, pad_last_batch=True, name="files")
    if is_random:
        images = fn.decoders.image_random_crop(files, random_area=(0.08, 1), random_aspect_ratio=(3 / 4, 4 / 3))
        return fn.flip(fn.resize(images, **_ANTIALIASED), horizontal=fn.random.coin_flip())
    shape = fn.peek_image_shape(files)
    side = fn.cast(fn.reductions.min(shape[:2]), dtype=types.FLOAT)
    return fn.resize(fn.decoders.image_crop(files, crop_h=side, crop_w=side), **_ANTIALIASED)


def load(job):
    options = {"batch_size": job.batch_size, "num_threads": max(1, job.workers), "device_id": None}
    pipeline = _pipeline(job.directory, job.samples == "crops", **options)
    partial = LastBatchPolicy.PARTIAL
    batches = DALIGenericIterator(pipeline, ["image"], reader_name="files", auto_reset=True, last_batch_policy=partial)
    return Epochs(lambda: (batch["image"].permute(0, 3, 1, 2) for (batch,) in batches))
