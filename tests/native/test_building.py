"""The package builds with and without a compiler. `tests/end_to_end/test_packaging.py` runs the usual wheel."""

import json
import os
import subprocess
import sys

from tests.end_to_end.test_packaging import ROOT, python
from tests.samples import image_of


def native_check(wheel, folder):
    """Install a wheel, decode an image with it, and return what its doctor says of the C module."""
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", folder / "site", wheel)
    variables = {"PYTHONPATH": str(folder / "site"), "TIERCACHE_DIR": str(folder / "cache")}
    outside = {"cwd": folder, "env": os.environ | variables}
    code = f"from tiercache.decoders import Image; print(Image(8, 'random')({image_of(0)!r}).shape)"
    assert python("-c", code, **outside) == "(3, 8, 8)\n"
    doctor = subprocess.run([sys.executable, "-m", "tiercache", "doctor", "--json"], capture_output=True, **outside)
    return next(check for check in json.loads(doctor.stdout)["checks"] if check["check"] == "native")


def test_a_wheel_from_the_source_archive_has_the_module(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*-cp311-abi3-linux_*.whl")
    assert native_check(wheel, tmp_path)["status"] == "ok"


def test_without_a_compiler_the_package_works_and_the_doctor_says_so(tmp_path):
    variables = os.environ | {"CC": str(tmp_path / "absent")}
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT, env=variables)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    check = native_check(wheel, tmp_path)
    assert check["status"] == "advice"
    assert "Pillow" in check["text"]
    assert "C compiler" in check["remedy"]
