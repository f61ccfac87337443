"""Runs a module of the tests as two gloo ranks, which meet through a file."""

import json
import os
import subprocess
import sys
from pathlib import Path


def results_of_ranks(module, node, folder, *arguments):
    """Each rank gets `arguments`, the folder and its number, and writes its results to `<number>.json` there."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    shared |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "GLOO_SOCKET_IFNAME": "lo", **node.environment()}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", module.__name__, *arguments, folder, rank],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=Path(__file__).parents[2],
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(170) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]
