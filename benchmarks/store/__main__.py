"""Serves a directory by hand: `python -m benchmarks.store DIRECTORY --latency 0.03`."""

import argparse
import contextlib
import signal
from pathlib import Path

from benchmarks.store import Store


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.store", description="Serve files as S3 does.")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--url", default="s3://data/", help="where the files appear (default: %(default)s)")
    parser.add_argument("--latency", type=float, default=0, help="seconds until the first byte")
    parser.add_argument("--bytes-per-second", type=float, default=0, help="a limit for each connection")
    options = parser.parse_args()
    if not options.directory.is_dir():
        parser.error(f"{options.directory} is not a directory")
    with Store(options.latency, options.bytes_per_second) as store, contextlib.suppress(KeyboardInterrupt):
        store.mount(options.url, options.directory)
        print(f"# Serving {options.directory} as {options.url} until interrupted. To read it:")
        print("export", *(f"{name}={value}" for name, value in store.environment().items()), flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
