import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_SANITIZERS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
_PROGRAM = """
import importlib, importlib.util, sys
from tiercache import _native
spec = importlib.util.spec_from_file_location("_compiled", sys.argv[1])
_native.compiled = importlib.util.module_from_spec(spec)
print(getattr(importlib.import_module(sys.argv[2]), sys.argv[3])())
"""


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """Calls a module's function in a process whose C module has the sanitizers and these flags. Returns its text."""
    import hatch_build

    folder = tmp_path_factory.mktemp("sanitized")
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no address sanitizer")
    # Python's own allocator would hide the ends of small objects.
    variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}

    def call(function, flags=""):
        if not (module := folder / f"module{flags}.so").exists():
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("CFLAGS", f"{_SANITIZERS} {flags}")
                assert hatch_build.compile_module(module)
        command = [sys.executable, "-c", _PROGRAM, module, function.__module__, function.__name__]
        result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return call
