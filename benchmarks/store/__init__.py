"""An S3 stand-in for tests and benchmarks, with latency, faults and a log, in a process of its own."""

from benchmarks.store.handle import Store
from benchmarks.store.service import Request

__all__ = ["Request", "Store"]
