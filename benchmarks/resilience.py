"""Kills, faults, crowds and a million objects."""

import os
import random
import signal
import threading
import time

import xxhash

from benchmarks import chaos
from benchmarks.harness import IMAGES, Row, drain, in_processes, memory_bytes, seconds_of
from tiercache._client.sinks import Slices
from tiercache_adapters.torch import Loader


def _digests(loader, each=lambda: None):
    """One for each batch of an epoch, over its keys and bytes."""
    digests = []
    for batch in loader:
        digests.append(xxhash.xxh3_64_hexdigest(b"".join([*map(str.encode, batch["__key__"]), *batch["image"]])))
        each()
    return digests


def _calm_epochs(bench, count):
    with bench.node() as node, Loader(node.dataset(IMAGES), 64, shuffle=True) as loader:
        return [_digests(loader) for _ in range(count)]


def kills(bench):
    rng, killed, epochs = random.Random(0), [], []
    third = f"{bench.image_bytes // 3}B"
    with (
        bench.node(ram_limit=third, disk_limit=third) as node,
        Loader(node.dataset(IMAGES), 64, shuffle=True) as loader,
    ):

        def kill():
            while len(killed) < 50:
                time.sleep(rng.uniform(0.05, 1.0))
                if status := node.status():
                    node.kill()
                    killed.append(status["pid"])

        killer = threading.Thread(target=kill, daemon=True)
        killer.start()
        while killer.is_alive():
            epochs.append(_digests(loader, lambda: time.sleep(0.01)))
    same = epochs == _calm_epochs(bench, len(epochs))
    yield Row(
        f"{len(set(killed))} kills of the daemon at random points of {len(epochs)} epochs",
        "no wrong, lost or repeated sample; no failed job; no clean-up",
        "every batch as in a calm run" if same else "batches differ",
        same,
    )


def store_faults(bench):
    with (
        bench.node(ram_limit="128MiB", disk_limit="0") as node,
        Loader(node.dataset(IMAGES), 64, shuffle=True) as loader,
    ):
        bench.store.configure(error_share=0.1, cut_share=0.05)
        epochs = [_digests(loader)]
        bench.store.reset()
        bench.store.configure(down=True)
        threading.Timer(20, bench.store.reset).start()
        epochs.append(_digests(loader))
    same = epochs == _calm_epochs(bench, 2)
    yield Row(
        "10% 503s and 5% cut bodies; then the store gone for 20 s",
        "identical epochs",
        "every batch as in a calm run" if same else "batches differ",
        same,
    )


def chaos_run(bench):
    seen = chaos.run(reads=1_000_000)
    yield Row(
        f"{seen['reads']:,} reads amid overwrites, kills and store faults",
        "no wrong byte; neither limit exceeded",
        f"{seen['wrong_reads']} wrong, {seen['failed_reads']} failed; disk at most "
        f"{seen['peak_disk_bytes'] / seen['disk_limit_bytes']:.0%} of its limit; memory at most the limit + "
        f"{(seen['peak_ram_bytes'] - seen['ram_limit_bytes']) / 1e6:.0f} MB",
        seen["passed"],
    )


def crowd(bench):
    """The first client stops itself while it holds a lease, and is woken only when the others are done."""

    def client(number, barrier):
        data = node.dataset(IMAGES)
        barrier.wait()
        if number == 0:
            return read_and_stop(data)
        indices = random.Random(number).sample(range(len(data)), 128)
        samples = data.__getitems__(indices)
        right = all(sample["image"] == (bench.jpegs / sample["__key__"]).read_bytes() for sample in samples)
        (node.dir / f"done-{number}").touch()
        return right

    def read_and_stop(data):
        take = Slices.take

        def stop(*arguments):
            Slices.take = take
            (node.dir / "stopped").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
            take(*arguments)

        Slices.take = stop
        return all(s["image"] == (bench.jpegs / s["__key__"]).read_bytes() for s in data.__getitems__(range(128)))

    def wake():
        deadline = time.monotonic() + 240
        while len(list(node.dir.glob("done-*"))) < 127 and time.monotonic() < deadline:
            time.sleep(0.2)
        finished.append(len(list(node.dir.glob("done-*"))))
        os.kill(int((node.dir / "stopped").read_text()), signal.SIGCONT)

    finished = []
    with bench.node(ram_limit="32MiB") as node:
        threading.Thread(target=wake, daemon=True).start()
        right = sum(in_processes(client, 128))
    yield Row(
        "128 clients at once in 32 MiB of RAM, one stopped while it holds a lease",
        "all the others finish",
        f"{finished[0]} finished meanwhile; {right} of 128 read the right bytes",
        finished == [127] and right == 128,
    )


def _cold_and_warm_seconds(node, prefix, batch_size):
    def epoch():
        with Loader(node.dataset(prefix, "files"), batch_size, shuffle=True) as loader:
            drain(loader)

    return seconds_of(epoch), seconds_of(epoch)


def million(bench):
    (bench.directory / "small.dat").write_bytes(os.urandom(1000))
    bench.store.configure(latency_seconds=0)
    timings = []
    for count in (100_000, 1_000_000):
        prefix = f"s3://bench/{count}/"
        bench.copies(prefix, [bench.directory / "small.dat"], count)
        with bench.node() as node:
            empty_bytes = memory_bytes(node.status()["pid"], "RssAnon")
            timings.append(_cold_and_warm_seconds(node, prefix, 1024))
            if count == 1_000_000:
                yield _restart(bench, node, prefix, empty_bytes)
    bench.store.reset()
    cold, warm = (large / small for small, large in zip(*timings, strict=True))
    yield Row(
        "ten times the objects (100,000 to a million, of 1 KB)",
        "at most 12x the time",
        f"{cold:.1f}x cold, {warm:.1f}x warm",
        max(cold, warm) <= 12,
    )


def _restart(bench, node, prefix, empty_bytes):
    data = node.dataset(prefix, "files")
    node.stop()
    bench.store.clear_log()
    seconds = seconds_of(lambda: data[len(data) // 2])
    drain(Loader(data, 1024, shuffle=True))
    each = (memory_bytes(node.status()["pid"], "RssAnon") - empty_bytes) / len(data)
    gets = bench.store.totals()["get"]
    return Row(
        "restart with a million cached objects",
        "serving within 3 s; at most 150 bytes of RssAnon each, after all are read",
        f"{seconds:.1f} s; {each:.0f} bytes; {gets} GETs",
        seconds <= 3 and each <= 150 and not gets,
    )


def more_bytes(bench):
    """Both sizes pass through a cache that holds half of them."""
    timings = []
    for times in (1, 10):
        prefix = f"s3://bench/bytes-{times}/"
        size = bench.copies(prefix, bench.shards, times)
        with bench.node(ram_limit="256MiB", disk_limit=f"{size // 2}B") as node:
            timings.append(sum(_cold_and_warm_seconds(node, prefix, 1)))
    ratio = timings[1] / timings[0]
    yield Row("ten times the bytes (0.6 to 6.3 GB), two epochs", "at most 12x the time", f"{ratio:.1f}x", ratio <= 12)


CASES = (kills, store_faults, crowd, chaos_run, million, more_bytes)
