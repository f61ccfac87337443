"""The recipe for PaddlePaddle. It runs in a process of its own, to keep its libraries apart from the others'."""

import json
import os
import subprocess
import sys

from tests.frameworks.examples import example

DRIVER = """
import json, os, sys

import tiercache_adapters.numpy


class Watched(tiercache_adapters.numpy.Loader):
    def __iter__(self):
        for batch in super().__iter__():
            if len(seen) == stop:
                raise KeyboardInterrupt
            seen.append(batch["__index__"][batch["__valid__"]].tolist())
            yield batch


def run(folder):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    try:
        exec(sys.argv[1], made := {})
    except KeyboardInterrupt:
        pass
    finally:
        os.chdir("..")
    return made["model"].parameters()[0].numpy().tolist()


tiercache_adapters.numpy.Loader, results = Watched, {}
for name, folder, stop in [("unbroken", "a", None), ("stopped", "b", 5), ("resumed", "b", None)]:
    seen = []
    results[name] = {"weights": run(folder), "seen": seen}
print(json.dumps(results))
"""


def test_the_recipe_trains_and_resumes_to_the_same_weights(images_url, tmp_path):
    program = example(
        "frameworks.md", "PaddlePaddle", {"s3://bucket/train/": images_url, "=1000": "=12", "% 100": "% 5"}
    )
    command, environment = [sys.executable, "-c", DRIVER, program], os.environ | {"HOME": str(tmp_path)}
    output = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True).stdout
    unbroken, stopped, resumed = json.loads(output.splitlines()[-1]).values()
    assert sorted(index for batch in unbroken["seen"][:4] for index in batch) == list(range(26))
    assert stopped["seen"] + resumed["seen"] == unbroken["seen"]
    assert resumed["weights"] == unbroken["weights"] != stopped["weights"]
