"""Datasets: opening them, saving manifests, selections and mixes."""

from tiercache._datasets import concatenation  # noqa: F401  # which tells `Dataset.from_pickle` of its kind
