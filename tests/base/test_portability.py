"""The package runs on any build of Python for Linux, and says so plainly elsewhere."""

import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tiercache._base import linux

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_import_says_that_linux_is_needed(platform):
    code = f"import sys; sys.platform = {platform!r}; sys.modules['fcntl'] = None; import tiercache"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.stderr.splitlines()[-1].startswith(f"ImportError: tiercache needs Linux, and this is {platform}")


def test_nothing_uses_the_names_that_condas_python_lacks():
    lacking = re.compile(r"\b(os\.(memfd_create|MFD_|RWF_|pidfd_)|fcntl\.F_\w*SEAL|signal\.pidfd_)")
    paths = [path for folder in ("tiercache", "adapters") for path in (ROOT / folder).rglob("*.py")]
    assert paths
    assert [path for path in paths if lacking.search(path.read_text())] == []


def test_a_sealed_memory_file_cannot_change(tmp_path):
    with open(linux.memory_file("test"), "wb", buffering=0) as file, open(tmp_path / "plain", "wb") as plain:
        assert not os.get_inheritable(file.fileno())
        linux.add_seals(file.fileno(), linux.SEAL_GROW)
        assert linux.has_seals(file.fileno(), linux.SEAL_GROW)
        assert not linux.has_seals(file.fileno(), linux.SEAL_GROW | linux.SEAL_WRITE)
        assert not linux.has_seals(plain.fileno(), linux.SEAL_GROW)
        with pytest.raises(PermissionError):
            file.write(b"more")


def test_a_process_is_signalled_and_awaited_through_its_descriptor():
    sleeper = subprocess.Popen(["sleep", "60"])
    with sleeper, open(linux.open_process(sleeper.pid), "rb", buffering=0) as process:
        linux.signal_process(process.fileno(), signal.SIGKILL)
        assert select.select([process], [], [], 30)[0]
    assert sleeper.returncode == -signal.SIGKILL
    with pytest.raises(ProcessLookupError):
        linux.open_process(sleeper.pid)


def test_a_cached_read_fills_each_buffer_in_turn(tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")
    buffers = [bytearray(2), bytearray(), memoryview(bytearray(9))[1:4]]
    with open(tmp_path / "file", "rb") as file:
        try:
            count = linux.read_cached(file.fileno(), buffers, 3)
        except OSError as error:
            pytest.skip(f"this filesystem has no reads that never wait: {error}")
    assert (count, list(map(bytes, buffers))) == (5, [b"34", b"", b"567"])
