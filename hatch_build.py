"""Compiles the C files in `tiercache/_native` into one module. Without a compiler, the package is built without it.

Hatchling calls this for wheels and editable installs. `python hatch_build.py` compiles in place, if a source is newer.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
PACKAGE = "tiercache/_native"
# One file serves Python 3.11 and every later version, but for the free-threaded builds, which have no such interface.
IS_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")
MODULE = f"{PACKAGE}/_compiled{'.abi3.so' if IS_STABLE else sysconfig.get_config_var('EXT_SUFFIX')}"


def compile_module(target: Path) -> bool:
    """Compile with `$CC` and `$CFLAGS`, and say whether that worked."""
    command = [
        *shlex.split(os.environ.get("CC") or "cc"),
        # Without contraction, floats round alike on processors with and without fused multiply-add.
        *("-std=gnu11", "-O3", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
        *(["-DPy_LIMITED_API=0x030B0000"] if IS_STABLE else []),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *("-I", sysconfig.get_path("include"), "-o", target, *sorted((ROOT / PACKAGE).glob("*.c")), "-lm", "-ldl"),
    ]
    target.unlink(missing_ok=True)
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"tiercache will be slower, since its C module could not be compiled: {error}", file=sys.stderr)
        return False
    return True


class NativeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            compile_module(ROOT / MODULE)
        elif compile_module(built := Path(self._folder.name, "module.so")):
            build_data["force_include"][str(built)] = MODULE
            build_data["pure_python"] = False
            build_data.update({"tag": f"cp311-abi3-linux_{platform.machine()}"} if IS_STABLE else {"infer_tag": True})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    module, changed = ROOT / MODULE, max(path.stat().st_mtime for path in (ROOT / PACKAGE).glob("*.[ch]"))
    sys.exit(0 if (module.exists() and module.stat().st_mtime > changed) or compile_module(module) else 1)
