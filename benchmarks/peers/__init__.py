"""tiercache beside other loaders: `python -m benchmarks.peers`, in the environment of requirements.txt.

`works` says who does what, `race` runs them, and `report` and `chart` show the results. Each contender lives in a
process of its own (`host`), where one module of `loaders` drives its library.
"""

import os


def own_loaders(bench):
    """The rows for MDS and LitData shards, for `python -m benchmarks`. PEERS_PYTHON is the peers' interpreter."""
    # Imported late, since every contender's process imports this package.
    from benchmarks.harness import Row
    from benchmarks.peers import race, report, stage, works

    if not (python := os.environ.get("PEERS_PYTHON")):
        how = "not run: `make benchmark-peers` has these rows, or set `PEERS_PYTHON` to its environment's python"
        yield Row("MDS and LitData shards, warm", "3x their own loaders", how)
        return
    with race.Race(stage.Stage(bench.directory, bench.store), python) as racing:
        for work in works.OWN_LOADERS:
            yield from report.rows({work.name: racing.measure(work, work.contenders)})


CASES = (own_loaders,)
