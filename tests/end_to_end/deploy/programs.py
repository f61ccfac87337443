"""Programs that not every machine has."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
SEARCH_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"


def program(*names):
    """The first of these that is installed. Without one the test skips, or in CI fails."""
    for name in names:
        if path := shutil.which(name, path=SEARCH_PATH):
            return path
    stop = pytest.fail if os.environ.get("REQUIRE_SERVERS") == "1" else pytest.skip
    return stop(f"{names[0]} is not installed")


def run(name, *arguments, stdin=None):
    return subprocess.run([program(name), *map(str, arguments)], input=stdin, capture_output=True, text=True)


def passes(name, *arguments, stdin=None):
    result = run(name, *arguments, stdin=stdin)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr
