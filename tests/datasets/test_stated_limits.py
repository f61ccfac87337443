"""Patterns past their limit are refused at once, and a mix of many datasets needs few descriptors."""

import subprocess
import sys

import braceexpand
import pytest

from tests.datasets.helpers import put
from tiercache._client import braces

REFUSE = """
import resource, sys, tiercache
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
for url in sys.argv[1:]:
    try:
        tiercache.dataset(url)
    except tiercache.ConfigError as error:
        print(error)
"""

MIX = """
import pickle, resource, sys, tiercache
from tiercache_adapters.numpy import Loader
resource.setrlimit(resource.RLIMIT_NOFILE, (112, 112))
prefix, path = sys.argv[1:]
mixed = tiercache.mix([(tiercache.dataset(f"{prefix}{number}/"), 1) for number in range(120)])
mixed.save(path)
for data in (mixed, pickle.loads(pickle.dumps(tiercache.dataset(path)))):
    with Loader(data, 60, shuffle=True, steps=2, collate=list, job="mix") as loader:
        print(sorted(int(sample["data"]) for batch in loader for sample in batch) == list(range(120)))
"""


def run(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    "pattern", ["{0..9}{a..e}", "{a,b{1..3},}x{09..00..2}", "{x{1..4}}", "a,b{-2..2}{c}", "{Z..b}"]
)
def test_names_are_counted_as_they_are_expanded(pattern):
    assert braces._count(pattern) == len(list(braceexpand.braceexpand(pattern)))


def test_huge_patterns_are_refused_before_any_request(node, store, prefix, unlisted, tmp_path):
    patterns = ["s-{0..9999999999}.tar", "{0..9999}/{0..9999}-{0..9999}.tar", "{a,{0..9999999999}}.tar", "{a,b}" * 40]
    urls = [root + pattern for root in (prefix, f"{unlisted.endpoint}/", f"{tmp_path}/") for pattern in patterns]
    for url, line in zip(urls, run(REFUSE, *urls), strict=True):
        assert f"{url} names over a million objects" in line
    assert store.log() == []


@pytest.mark.slow
@pytest.mark.usefixtures("real_launcher")
def test_a_mix_works_with_fewer_descriptors_than_datasets(make_node, store, prefix, tmp_path):
    put(store, prefix, {f"{number}/a.dat": b"%d" % number for number in range(120)})
    make_node()
    assert run(MIX, prefix, tmp_path / "mix.tiercache") == ["True", "True"]
