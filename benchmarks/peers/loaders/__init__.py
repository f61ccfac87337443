"""One module for each contender. Its `load(job)` returns something that yields an epoch's batches when iterated.

A batch is a tensor, or a list of `bytes`. Importing a module imports all that its library would import later, so that
no run pays for it.
"""

import warnings

SHUFFLE_BUFFER = 1000


def loader_options(job):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return {"batch_size": job.batch_size, "num_workers": job.workers, "persistent_workers": job.workers > 0}
