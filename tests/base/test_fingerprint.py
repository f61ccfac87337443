"""A function's fingerprint changes with whatever decides its results, and with nothing else."""

import importlib
import os
import subprocess
import sys
import types

import pytest
import torch

from tiercache._base.fingerprint import fingerprint, wary_fingerprint

MODEL = """
class Base:
    def helper(self, x): return x * {0}
class Model(Base):
    def __init__(self): self.steps = []; self.add({1}); self.calls = 0
    def add(self, step): self.steps.append(step)
    def __call__(self, x): self.calls += 1; return self.helper(x) + sum(self.steps)
f = Model()
"""
CHANGING = [
    "def f(x): return x + {}",
    "def f(x, n={}): return x + n",
    "def f(x, *, n={}): return x + n",
    "N = {}\nf = lambda x: [x + N for _ in 'ab']",
    "def g(x): return x + {}\ndef f(x): return g(x)",
    "def make(n): return lambda x: x + n\nf = make({})",
    "options = dict(sizes=[{}])\ndef f(x): return x + options['sizes'][0]",
    "import functools, operator\nf = functools.partial(operator.add, {})",
    "import functools\n@functools.cache\ndef g(x): return x + {}\ndef f(x): return g(x)",
    "import numpy as np\nbank = np.zeros(5000); bank[2500] = {}\ndef f(x): return np.add(bank, x)",
    "import numpy as np\nf = [None, np.sin, np.cos][{}]",
    "import torch\nmean = torch.full((2,), {}, dtype=torch.bfloat16)\ndef f(x): return mean.add(x)",
    "import torch\nnet = torch.nn.Linear(1, 1, False); net.weight.data.fill_({})\nf = lambda x: net(torch.ones(1))",
    "import types\nhelpers = types.ModuleType('own'); helpers.N = {}\ndef f(x): return x + helpers.N",
    "import argparse\nargs = argparse.Namespace(n={}, calls=0)\ndef f(x): args.calls += 1; return x + args.n",
    "from tiercache.decoders import Image\nimage = Image({})\ndef f(x): return x or image(x)",
    "import re\npattern = re.compile('a{}')\ndef f(x): return pattern.sub('', str(x))",
    "import struct\nlayout = struct.Struct('{}i')\ndef f(x): return layout.size",
    "import types\nids = types.MappingProxyType(dict(a={}))\ndef f(x): return ids['a']",
    "known = dict.fromkeys([{}]).keys()\ndef f(x): return x in known",
    "import numpy.fft, numpy.linalg\ndef f(x, module=[None, numpy.fft, numpy.linalg][{}]): return x",
    "options = dict(n={})\ndef f(x): return x + options.setdefault('n', 0)",
    "job = dict(calls=0, n={})\ndef f(x): job['calls'] += 1; return x + job['n']",
    "def f(x): f.calls += 1; f.seen.append(x); return x + f.n\nf.calls, f.seen, f.n = 0, [], {}",
    "import torch\nnet = torch.nn.PReLU(init={})\ndef f(x):\n global net\n net = net.to('cpu')",
    "class F:\n def __call__(self, x): self.n = int(self.n); self.c = self.c + 1\nf = F(); f.n, f.c = {}, 0",
    "class A:\n def add(s, x): s.seen.append(x); return x + s.n\na = A(); a.seen, a.n = [], {}\ndef f(x): a.add(x)",
    "import msgspec\nclass Options(msgspec.Struct):\n n: int = {}\ndef f(x): return x + Options().n",
    "import types\nm = types.ModuleType('own'); m.g = lambda x: x + {}\ndef f(x, n='g'): return getattr(m, n)(x)",
    "def g(x): return x + {}\ndef f(x, name='g'): return globals()[name](x)",
    MODEL.format("{}", 1),
    MODEL.format(1, "{}"),
    MODEL.format(1, "{}") + "f = f.__call__",
]
COUNTING = """
import itertools, threading
calls, by_key, total, lock, ticks, model = [], {}, 0, threading.Lock(), itertools.count(), None
import collections
tally, box, last = collections.Counter(), [0], {}
def f(x):
    global total, model
    tally["calls"] += 1; box[0] += 1; last["x"] = str(x)
    with lock:
        calls.append(x); by_key[x] = by_key.get(x, 0) + 1; total += next(ticks) + 1
    if model is None:
        model = object()
    return x in {"a", "b", "c", "d"}
"""


def made(source):
    exec(source, vars(module := types.ModuleType("job")))
    return module.f


@pytest.mark.parametrize("source", CHANGING)
def test_a_change_of_code_or_values_shows_and_calls_do_not(source):
    first, other = made(source.format(1)), made(source.format(2))
    before = fingerprint(first)
    first(1)
    assert before == fingerprint(first) == fingerprint(made("# moved down\n\n" + source.format(1)))
    assert before != fingerprint(other)
    assert wary_fingerprint(first) == (before, [])


@pytest.mark.parametrize("default", ["if s.n is None: s.n = 9", "s.n = s.n or 9", "if not s.n: s.n = 9"])
def test_a_value_that_was_given_in_place_of_a_default_counts(default):
    source = f"class F:\n def __call__(s, x):\n  {default}\n  return x * s.n[0]\nf = F(); f.n = [{{}}]"
    first, again, other = (wary_fingerprint(made(source.format(number))) for number in (1, 1, 2))
    assert first == again != other


def test_constants_that_a_function_does_not_use_do_not_count():
    source = "RANK = {}\ndef f(net, x): return getattr(net.eval(), 'data', x)"
    assert wary_fingerprint(made(source.format(0))) == wary_fingerprint(made(source.format(1)))


def test_a_native_object_of_a_package_is_named_but_a_lock_is_not():
    function = made("import threading, xxhash\nlock, sum = threading.Lock(), xxhash.xxh64()\nf = lambda x: (lock, sum)")
    assert wary_fingerprint(function)[1] == ["xxhash.xxh64"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_weights_of_a_torchscript_model_count(tmp_path):
    for slope in (1, 2):
        torch.jit.trace(torch.nn.PReLU(init=slope), torch.ones(1)).save(tmp_path / f"{slope}.pt")
    first, again, other = (fingerprint(torch.jit.load(tmp_path / f"{slope}.pt")) for slope in (1, 1, 2))
    assert first == again != other


def test_state_that_the_function_keeps_and_the_hash_seed_do_not_count():
    (function := made(COUNTING))(1)
    code = f"{COUNTING}\nfrom {fingerprint.__module__} import fingerprint\nprint(fingerprint(f))"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert printed.strip() == fingerprint(function)


@pytest.mark.parametrize(
    "body", ["from own_steps import scale; return scale(x)", "import own_steps as s; return s.scale(x)"]
)
def test_a_users_module_counts_when_it_is_imported_in_the_body(body, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    exec(f"def decode(x):\n    import json; {body}\n    import absent_package", names := {"__name__": "__main__"})
    found = []
    for factor in (2, 30, 2):
        (tmp_path / "own_steps.py").write_text(f"def scale(x):\n    return x * {factor}\n")
        importlib.invalidate_caches()
        found.append(fingerprint(names["decode"]))
        assert names["decode"](1) == factor
        del sys.modules["own_steps"]
    assert found[0] == found[2] != found[1]
