"""The targets and the full table, from the results alone.

Results hold, for each work and contender, its `workers` and `runs`. One marked `earlier` was left out of the latest
measurement of that work: it is shown, but no ratio is taken against it.
"""

import statistics

from benchmarks.harness import Row
from benchmarks.peers.works import DALI, LOCAL, OBSTORE, OURS, OURS_PIXELS, OWN_LOADERS, SPDL, WORKS

_PEER = "the fastest peer"
_CONNECTION_MB = 90
# The work, our contender, its rival, and the ratio to reach.
_RATIOS = (
    ("cold_files", OURS, OBSTORE, 1.2),
    ("cold_shards", OURS, _PEER, 2.2),
    ("cold_tokens", OURS, _PEER, 4),
    ("warm_bytes", OURS, _PEER, 6),
    ("warm_bytes", OURS, LOCAL, 3),
    ("warm_tokens", OURS, _PEER, 10),
    ("warm_tokens", OURS, LOCAL, 10),
    ("disk", OURS, LOCAL, 1.2),
    ("disk_dropped", OURS, LOCAL, 1),
    ("crops", OURS, LOCAL, 2.2),
    ("crops", OURS, SPDL, 1),
    ("crops", OURS, DALI, 1),
    ("crops", OURS_PIXELS, LOCAL, 8),
    ("photographs", OURS, LOCAL, 5),
    ("photographs", OURS, _PEER, 1),
    *((work.name, OURS, _PEER, 3) for work in OWN_LOADERS),
)


def median(result, figure):
    return statistics.median(run[figure] for run in result["runs"])


def rate(result):
    return statistics.median(run["samples"] / run["seconds"] for run in result["runs"])


def fastest_peer(results):
    """The name of the fastest contender but the local `DataLoader`, among those measured with tiercache."""
    peers = [name for name in results if name not in (OURS, OURS_PIXELS, LOCAL) and not results[name].get("earlier")]
    return min(peers, key=lambda name: median(results[name], "seconds"), default=None)


def _described(name, result):
    workers = "" if result["workers"] is None else f" with {result['workers']} workers"
    return name + workers + (", projected" if any(run["projected"] for run in result["runs"]) else "")


def _ratio_rows(work, results, ours, rival, target):
    """One row, or none if the rival was left out."""
    name = fastest_peer(results) if rival == _PEER else rival
    if name not in results or results[name].get("earlier"):
        return
    mine, theirs = rate(results[ours]), rate(results[name])
    yield Row(
        work.title + (", with `cache=True`" if ours == OURS_PIXELS else ""),
        f"{target}x " + ("its own loader" if work in OWN_LOADERS else "local files" if rival == LOCAL else rival),
        f"{mine / theirs:.2f}x ({mine:,.0f} a second against {theirs:,.0f}: {_described(name, results[name])})",
        mine >= target * theirs,
    )


def rows(works):
    for name, *ratio in _RATIOS:
        if name in works:
            yield from _ratio_rows(WORKS[name], works[name], *ratio)
    for name in (name for name in works if WORKS[name].state == "first" and fastest_peer(works[name])):
        peer = fastest_peer(works[name])
        mine, theirs = (median(works[name][who], "seconds") for who in (OURS, peer))
        measured = f"{mine:.2f} s against {theirs:.2f} s: {_described(peer, works[name][peer])}"
        yield Row(WORKS[name].title, "sooner than every peer", measured, mine < theirs)
    for name, sample, most in (("cold_files", "cold 100 KB object", 400), ("warm_tokens", "warm token window", 1)):
        if name in works:
            spent = median(works[name][OURS], "daemon_cpu_seconds") / median(works[name][OURS], "samples") * 1e6
            measured = f"{spent:,.0f} µs" if spent >= 10 else f"{spent:.2f} µs"
            yield Row(f"daemon CPU for a {sample}", f"at most {most} µs", measured, spent <= most)
    if fastest_peer(works.get("open_file", {})):
        results = works["open_file"]
        mine, peer = rate(results[OURS]), fastest_peer(results)
        measured = f"{mine / _CONNECTION_MB:.2f}x ({mine:,.0f} MB a second; {peer} {rate(results[peer]):,.0f})"
        target = f"5x one connection's {_CONNECTION_MB} MB/s"
        yield Row("lazily opened file, cold, sequential", target, measured, mine >= 5 * _CONNECTION_MB)


def _table_line(work, name, result):
    runs = result["runs"]
    if work.state == "first":
        figures, form = [run["seconds"] for run in runs], "{:.2f}"
    else:
        figures, form = [run["samples"] / run["seconds"] for run in runs], "{:,.0f}"
    middle, least, most = (form.format(choose(figures)) for choose in (statistics.median, min, max))
    notes = {
        "projected": any(run["projected"] for run in runs),
        "from an earlier run": result.get("earlier"),
        "made GETs while warm": work.warm and any(run["gets"] for run in runs),
    }
    cells = (
        work.title,
        name,
        "" if result["workers"] is None else result["workers"],
        middle + (" s" if work.state == "first" else " MB/s" if work.samples == "pieces" else "/s"),
        f"{least} to {most}",
        f"{median(result, 'cpu_seconds'):.2f}",
        f"{max(run['peak_bytes'] for run in runs) / 1e6:,.0f}",
        "; ".join(note for note, holds in notes.items() if holds),
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def text(results):
    works = {name: results["works"][name] for name in WORKS if name in results["works"]}
    lines = ["| work | target | measured | met |", "|---|---|---|---|", *map(str, rows(works)), ""]
    lines += ["| work | loader | workers | median | range | CPU s | peak MB | |", "|---|---|--:|--:|--:|--:|--:|---|"]
    for work, contenders in works.items():
        ranked = sorted(contenders.items(), key=lambda item: median(item[1], "seconds"))
        lines += (_table_line(WORKS[work], name, result) for name, result in ranked)
    if results["limits"]:
        lines += ["", "| the machine's limits | a second |", "|---|--:|"]
        lines += (f"| {name} | {figure:,.0f} |" for name, figure in results["limits"].items())
    return "\n".join(lines)


def into_page(page, results):
    """The page, with each table replaced by the new one that has the same heading."""
    tables = {table.partition("\n")[0]: table for table in text(results).split("\n\n")}
    return "\n\n".join(tables.get(part.partition("\n")[0], part) for part in page.strip().split("\n\n")) + "\n"
