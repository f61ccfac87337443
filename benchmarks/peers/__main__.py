"""Time tiercache beside its peers. Nothing else should be running.

Each work's results replace its earlier ones in the results file, and the tables and the chart show all of that file.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import sys
from pathlib import Path

from benchmarks.peers import chart, limits, report
from benchmarks.peers.race import Race
from benchmarks.peers.remote import ContenderError
from benchmarks.peers.stage import Stage
from benchmarks.peers.works import LOCAL, MODULES, WORKS
from tiercache import TiercacheError

_VERSION = 1
_NAMES = ("limits", *WORKS)
# The works that the README's table and chart show.
_README = (
    "cold_files", "cold_shards", "warm_bytes", "warm_tokens", "photographs", "crops", "disk", "cold_tokens",
    "disk_dropped", "first_files",
)  # fmt: skip
_PACKAGES = (
    "torch",
    "pillow",
    "litdata",
    "mosaicml-streaming",
    "webdataset",
    "s3torchconnector",
    "boto3",
    "diskcache",
    "obstore",
    "spdl",
    "nvidia-dali-cuda120",
    "megatron-energon",
)
_PEERS = sorted(set(MODULES.values()) - {"ours"})


def _modules(text):
    if unknown := set(names := text.split(",")) - set(_PEERS):
        raise argparse.ArgumentTypeError(f"there is no {', '.join(sorted(unknown))}: choose from {', '.join(_PEERS)}")
    return names


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"what to measure (default: all of {', '.join(_NAMES)})")
    add("--readme", action="store_true", help="also measure the works in the README, and by default no others")
    add("--data", type=Path, default=".benchmark-data", help="where data and best worker counts are kept (8 GB)")
    add("--results", type=Path, help="the JSON file (default: peers/results.json in the data directory)")
    add("--chart", type=Path, help="the SVG file (default: beside the results)")
    add("--page", type=Path, help="a Markdown file whose tables are replaced by the new ones, such as docs/peers.md")
    add("--fastest", action="store_true", help="only tiercache, local files, and the peer that was fastest last time")
    add("--peers", type=_modules, help=f"only tiercache and these, with commas: {', '.join(_PEERS)}")
    add(
        "--sweep",
        dest="sweeps",
        action="store_const",
        const="again",
        default="once",
        help="search again for the best worker counts",
    )
    add("--no-sweep", dest="sweeps", action="store_const", const="never", help="take the worker counts in works.py")
    add("--whole", action="store_true", help="cut no slow epoch short")
    add("--every-sample", action="store_true", help="check every sample, not only their count and each batch's first")
    add("--rounds", type=int, help="runs for each contender (default: 3 or 5)")
    add("--scale", type=float, default=1, help="a share of the usual data, from 0.02, to try the benchmark itself")
    add("--prepare", action="store_true", help="only make the data")
    add("--report", action="store_true", help="only print the tables and draw the chart")
    return parser


def _machine():
    return {
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
    }


def _measure(race, work, known, arguments):
    """The work's results. Peers that are left out keep those that are `known`."""
    chosen = work.contenders
    if arguments.peers:
        chosen = [entry for entry in chosen if entry.ours or MODULES[entry.name] in arguments.peers]
    if arguments.fastest and known:
        chosen = [entry for entry in chosen if entry.ours or entry.name in (LOCAL, report.fastest_peer(known))]
    return {name: result | {"earlier": True} for name, result in known.items()} | race.measure(work, chosen)


def _run(arguments, directory, results, path):
    """Saves the results after each work, and returns the names of those that failed."""
    failed, options = [], {"whole": arguments.whole, "every": arguments.every_sample, "rounds": arguments.rounds}
    with Stage.running(directory) as stage, Race(stage, sweeps=arguments.sweeps, **options) as race:
        stage.scale = arguments.scale
        for name in dict.fromkeys([*(_README if arguments.readme else ()), *arguments.names] or _NAMES):
            try:
                if arguments.prepare:
                    if name in WORKS:
                        race.prepare(WORKS[name])
                    continue
                if name in WORKS:
                    results["works"][name] = _measure(race, WORKS[name], results["works"].get(name, {}), arguments)
                else:
                    results["limits"] = limits.measure(stage)
            except (ContenderError, TiercacheError) as error:
                print(f"{name} failed, and keeps any earlier results. {error}", file=sys.stderr)
                failed.append(name)
            else:
                path.write_text(json.dumps(results, indent=1) + "\n")
    return failed


def main():
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(_NAMES):
        parser.error(f"there is no {', '.join(sorted(unknown))}: choose from {', '.join(_NAMES)}")
    if arguments.scale < 0.02 or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error("--scale is at least 0.02, and --rounds at least 1")
    directory = arguments.data if arguments.scale == 1 else arguments.data / f"scale-{arguments.scale:g}"
    path, failed = arguments.results or directory / "peers" / "results.json", []
    results = json.loads(path.read_text()) if path.exists() else {"version": _VERSION, "limits": {}, "works": {}}
    if results.get("version") != _VERSION:
        parser.error(f"{path} is not a results file of version {_VERSION}: remove it, or name another with --results")
    if arguments.report and not path.exists():
        parser.error(f"there are no results in {path}: run without --report first")
    if not arguments.report:
        try:
            results["machine"] = _machine()
        except importlib.metadata.PackageNotFoundError as error:
            parser.error(f"{error.name} is not installed: `make benchmark-peers` makes the peers' environment")
        path.parent.mkdir(parents=True, exist_ok=True)
        failed = _run(arguments, directory, results, path)
    if not arguments.prepare:
        drawing = arguments.chart or path.with_suffix(".svg")
        drawing.write_text(chart.svg(results))
        print(report.text(results))
        if arguments.page:
            arguments.page.write_text(report.into_page(arguments.page.read_text(), results))
        print(f"The results are in {path}, and the chart in {drawing}.", file=sys.stderr)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
