"""Run the benchmarks, and print each target beside what was measured. Nothing else should be running."""

import argparse
import importlib

from benchmarks.harness import Bench

DEFAULT_GROUPS = (
    *("throughput", "pixels", "transforms", "fetching", "accelerators", "gpu"),
    *("ordering", "money", "resilience", "formats", "tables"),
)
# The first is long, and the second needs `PEERS_PYTHON`. The others need the environment of `make test-frameworks`.
OTHER_GROUPS = ("soak", "peers", "adapters", "integrations")
GROUPS = {name: importlib.import_module(f"benchmarks.{name}").CASES for name in DEFAULT_GROUPS + OTHER_GROUPS}
CASES = {case.__name__: case for cases in GROUPS.values() for case in cases}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"groups ({', '.join(GROUPS)}) or cases")
    parser.add_argument("--data", default=".benchmark-data", help="where generated data is kept (it needs 15 GB)")
    arguments = parser.parse_args()
    names = arguments.names or DEFAULT_GROUPS
    if unknown := set(names) - GROUPS.keys() - CASES.keys():
        parser.error(f"there is no {', '.join(unknown)}: the cases are {', '.join(CASES)}")
    print("| work | target | measured | met |\n|---|---|---|---|")
    with Bench.running(arguments.data) as bench:
        for case in (case for name in names for case in GROUPS.get(name) or [CASES[name]]):
            for row in case(bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
