"""What a user gets from an install."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tiercache._base.settings import Settings, variable

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_built_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    places = python("-c", "import tiercache as a, tiercache_adapters as b; print(a.__file__, b.__file__)", **outside)
    assert all(Path(place).with_name("py.typed").is_relative_to(tmp_path) for place in places.split())
    assert all(Path(place).with_name("py.typed").exists() for place in places.split())
    python("-c", "from tiercache._native import compiled; assert compiled", **outside)
    printed = python("-m", "tiercache", "demo", "--epochs", 2, **outside)
    assert re.findall(r"hit rate +(\d+)%", printed) == ["0", "100"]
    cold, warm = (int(count.replace(",", "")) for count in re.findall(r"requests +([\d,]+),", printed))
    assert cold >= 1600
    assert warm == 0


def test_importing_loads_no_sdk_and_no_framework():
    loaded = python("-c", "import sys, tiercache, tiercache.decoders; print(*sys.modules)").split()
    assert not {"botocore", "torch", "cv2", "PIL", "pyarrow", "h5py", "fsspec", "google.auth", "azure.identity"} & set(
        loaded
    )


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{variable(name)}`" not in page] == []


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)[^)]*\)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
