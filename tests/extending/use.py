"""Uses the three examples as a user would, in a package that has them, and prints what it saw as JSON."""

import contextlib
import io
import json
import os
import time

import psutil

import tiercache
from tiercache import decoders
from tiercache._cli.main import cli
from tiercache_adapters.numpy import Loader

GENES = "depot://bucket/genes/"


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert not cli(arguments, standalone_mode=False)
    return json.loads(out.getvalue()) if "--json" in arguments else None


def error_of(function, *arguments):
    try:
        function(*arguments)
    except tiercache.TiercacheError as error:
        return str(error)
    return ""


def samples(url):
    (batch,) = Loader(tiercache.dataset(url), batch_size=3, shuffle=False)
    return [[name, bases.decode()] for name, bases in zip(batch["name"], batch["bases"], strict=True)]


def use_format():
    seen = {"estimate": command("estimate", GENES, "--json")}
    seen["before"] = command("warm", GENES, "--format", "fasta", "--dry-run", "--json")
    seen["warmed"] = command("warm", GENES, "--json")
    tiercache.dataset(GENES).save("saved.tiercache")
    command("index", GENES, "-o", "indexed.tiercache")
    for number in range(2):
        command("index", GENES, "--part", f"{number}/2", "-o", f"part{number}.tiercache")
    command("index", "--merge", "part0.tiercache", "part1.tiercache", "-o", "merged.tiercache")
    seen |= {way: samples(f"{way}.tiercache") for way in ("saved", "indexed", "merged")}
    return seen | {"loaded": samples(GENES), "wrong_format": error_of(tiercache.dataset, f"{GENES}a.fasta", "zip")}


def use_store():
    daemon = psutil.Process(command("status", "--json")["pid"])
    while not (workers := [one for one in daemon.children(recursive=True) if one.name() == "tiercache-fetch"]):
        time.sleep(0.01)
    before = workers[0].io_counters().read_chars
    seen = {"large": tiercache.connect().read("depot://bucket/large/0").hex()}
    seen["worker_bytes"] = workers[0].io_counters().read_chars - before
    data = tiercache.dataset("depot://bucket/hex/")
    modified = os.stat("bucket/hex/0.hex").st_mtime_ns
    os.utime("bucket/hex/0.hex", (0, 0))
    seen["changed"] = error_of(data.__getitem__, 0)
    os.utime("bucket/hex/0.hex", ns=(modified, modified))
    return seen | {"keys": [sample["__key__"] for sample in data], "daemon_variables": list(daemon.environ())}


def use_decoder():
    data = tiercache.dataset("depot://bucket/hex/")
    (batch,) = Loader(data, batch_size=2, shuffle=False, decode={"data": decoders.Hex()})
    return {"decoded": batch["data"].tolist(), "wrong_decoder": error_of(decoders.Hex(), b"\x89PNG\r\n")}


if __name__ == "__main__":
    print(json.dumps(use_format() | use_store() | use_decoder()))
