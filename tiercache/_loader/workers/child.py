"""The life of a worker process, from the fork on."""

import contextlib
import ctypes
import gc
import mmap
import os
import pickle
import random
import select
import signal
import sys
import traceback

import numpy as np

from tiercache._base.forking import die_with_parent
from tiercache._base.sample_errors import UserCodeError
from tiercache._client import stages
from tiercache._client.metering import ReadMeter
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.workers.imports import forget_locks
from tiercache._loader.workers.pipe import Failure, Lane, WorkerTask
from tiercache.errors import ConfigError

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


class Board(ctypes.Structure):
    """Numbers that a loader and one worker both see. Make it before the fork, with `shared`.

    The loader moves `turn` on when it no longer wants what it has asked for. While the worker `is_busy`, `sample`
    is the index of the sample that it is making.
    """

    _fields_ = (("turn", ctypes.c_int64), ("sample", ctypes.c_int64), ("is_busy", ctypes.c_bool))

    @classmethod
    def shared(cls) -> "Board":
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


def live(pipeline: Pipeline, job: str | None, lanes: list[Lane], board: Board, parent_pid: int) -> None:
    """Answer on the lanes until the loader hangs up. The thread that forked must outlive it."""
    gc.freeze()  # collecting the parent's garbage would copy its pages, and could free its CUDA memory
    if not die_with_parent(parent_pid):
        return
    forget_locks()
    _leave_signals_to_parent()
    _use_one_thread()
    stages.current.stage = "decode" if pipeline.source.cache else "job"
    stages.current.job = job
    if job and pipeline.source.cache:
        pipeline.source.cache.client.charge(job)  # the daemon matches reads to a plan by their process or job
    poller, by_fd = select.poll(), {}
    for lane in lanes:
        lane.take_side(is_worker=True, timeout_seconds=None)
        poller.register(lane.bell, select.POLLIN)
        by_fd[lane.bell.fileno()] = lane
    while True:
        for fd, _ in poller.poll():
            if not by_fd[fd].wait():
                return
            _answer(pipeline, by_fd[fd], board)


def _leave_signals_to_parent() -> None:
    """Ignore the signals that the parent handles. They reach the whole group, and a checkpoint must be saved once."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)  # programs that a transform runs would inherit SIG_IGN
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _use_one_thread() -> None:
    """Turn off libraries' thread pools, which do not survive a fork. The workers fill the cores between them."""
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def _seed_globals(seed: int) -> None:
    """Seed `random`, NumPy and torch. Each gets other bits, since three Mersenne Twisters would draw alike."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def _answer(pipeline: Pipeline, lane: Lane, board: Board) -> None:
    turn, jobs = lane.read()
    results: list[object] = []
    meter = ReadMeter()
    meter.attach()
    for job in map(WorkerTask._make, jobs):
        if board.turn != turn:
            break
        board.sample, board.is_busy = job.number, True
        try:
            _seed_globals(job.seed)
            results.append(pipeline.made(job.sample, job.number, job.seed, {}))
        except BaseException as error:
            results.append(Failure(_portable(error), "".join(traceback.format_exception(error))))
    board.is_busy = False
    try:
        lane.write((results, meter.spent))
    except Exception as error:
        lane.write((unsendable(error), meter.spent))
    lane.ring()


def _portable(error: BaseException) -> BaseException:
    """The error, or one that reads the same where it does not survive pickling."""
    with contextlib.suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
        if type(copy) is type(error) and str(copy) == str(error):
            return error
    return UserCodeError(f"{type(error).__name__}: {error}")


def unsendable(error: Exception) -> ConfigError:
    return ConfigError(
        f"a sample cannot pass between processes ({type(error).__name__}: {error}): "
        "make samples of values that pickle, such as arrays, tensors, numbers and strings, or leave processes out"
    )
