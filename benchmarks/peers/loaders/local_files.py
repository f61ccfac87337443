"""A stock DataLoader on local files."""

from torch.utils.data import DataLoader

from benchmarks.local import FileBytes, MappedWindows
from benchmarks.peers.job import WINDOW, transform
from benchmarks.peers.loaders import loader_options


class _Files(FileBytes):
    def __init__(self, job):
        super().__init__(sorted(job.directory.glob("*/*.jpg")))
        self._transform = transform(job)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return self._transform(file.read())


def load(job):
    dataset = MappedWindows(sorted(job.directory.iterdir()), WINDOW) if job.samples == "windows" else _Files(job)
    return DataLoader(dataset, shuffle=True, **loader_options(job))
