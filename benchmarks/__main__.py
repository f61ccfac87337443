"""Run the benchmarks, and print each target beside what was measured. Nothing else should be running."""

import argparse
import importlib.util
from pathlib import Path

from benchmarks.harness import Bench

DEFAULT_GROUPS = (
    *("throughput", "pixels", "transforms", "fetching", "accelerators", "gpu"),
    *("ordering", "mixing", "money", "resilience", "frozen", "formats", "tables", "labels", "video", "cliffs", "fleet"),
)
# The first two are long, the third needs `PEERS_PYTHON`, and the fourth `.ci/tools.sh`.
# From the fourth on, they need the environment of `make test-frameworks`.
OTHER_GROUPS = ("soak", "endurance", "peers", "gateway", "adapters", "integrations", "sequences")


def _groups(names):
    """The cases of the groups that hold `names`. No other is imported, since some need packages that others do not."""
    groups, missing = {}, set(names) - {*DEFAULT_GROUPS, *OTHER_GROUPS}
    for group in DEFAULT_GROUPS + OTHER_GROUPS:
        module = importlib.util.find_spec(f"benchmarks.{group}")
        if group in names or any(f"def {name}(" in Path(module.origin).read_text() for name in missing):
            groups[group] = importlib.import_module(module.name).CASES
    return groups


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"groups ({', '.join(DEFAULT_GROUPS + OTHER_GROUPS)}) or cases")
    parser.add_argument("--data", default=".benchmark-data", help="where generated data is kept (it needs 15 GB)")
    arguments = parser.parse_args()
    names = arguments.names or DEFAULT_GROUPS
    groups = _groups(names)
    cases = {case.__name__: case for group in groups.values() for case in group}
    if unknown := set(names) - groups.keys() - cases.keys():
        parser.error(f"there is no {', '.join(unknown)}: each group's module lists its `CASES`")
    print("| work | target | measured | met |\n|---|---|---|---|")
    with Bench.running(arguments.data) as bench:
        for case in (case for name in names for case in groups.get(name) or [cases[name]]):
            for row in case(bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
