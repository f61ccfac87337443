"""The daemon's log, in both formats."""

import json
import subprocess
import sys

SCRIPT = """
import logging, sys, warnings
from tiercache._base import logs, settings
logs.configure(settings.load_settings({"dir": sys.argv[1], "log_format": sys.argv[2]}), to_file=True)
log = logging.getLogger("tiercache")
log.warning("key %s", "é\\n\\x1b[2Jforged\\udcff", extra={"ledger": {"get": 1}, "level": "other", "odd": {1}})
try:
    1 / 0
except Exception:
    log.exception("failed")
warnings.warn("from a library")
"""


def logged(directory, log_format):
    subprocess.run([sys.executable, "-c", SCRIPT, directory, log_format], check=True)
    return (directory / "daemon.log").read_text(encoding="utf-8").splitlines()


def test_json_is_one_object_a_line(tmp_path):
    odd, failure, warning = map(json.loads, logged(tmp_path, "json"))
    assert odd.pop("time").endswith("+00:00")
    message = "key é\n\x1b[2Jforged\udcff"
    assert odd == {"level": "warning", "logger": "tiercache", "message": message, "ledger": {"get": 1}, "odd": "{1}"}
    assert "ZeroDivisionError" in failure["exception"]
    assert "from a library" in warning["message"]


def test_a_name_cannot_start_a_line_of_text(tmp_path):
    assert logged(tmp_path, "text")[0].endswith(r"WARNING key é\n\x1b[2Jforged\udcff")
