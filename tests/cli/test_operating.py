"""An operator's commands: `doctor`, `--help`, completion, and directories that are no cache."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.end_to_end.deploy.programs import ROOT, SEARCH_PATH, program
from tests.samples import put_files
from tiercache._base import extras
from tiercache._cli.main import cli as commands


def findings(result, status):
    checks = json.loads(result.out)["checks"]
    return {one["check"]: f"{one['text']} {one['remedy']}" for one in checks if one["status"] == status}


def test_all_is_well_and_the_doctors_requests_are_in_the_ledger(make_node, store, prefix, cli):
    node = make_node()
    put_files(store, prefix, 3, 100_000)
    assert cli("doctor").code == 0
    assert not store.log()
    result = cli("doctor", prefix)
    assert result.code == 0, result.out
    for words in ("directory", "limits", "daemon", "extras", "credentials", "latency", "rate"):
        assert words in result.out
    assert node.status() is None
    assert node.stats()["origin"] == store.totals()


@pytest.mark.parametrize("ending", ["d", "d/", "d/00001.dat", "d/*.dat", "d/{00000..99999999999}.dat"])
def test_the_doctor_takes_any_kind_of_url(node, store, prefix, cli, ending):
    put_files(store, prefix + "d/", 2)
    result = cli("doctor", prefix + ending, "--json")
    assert (result.code, findings(result, "problem")) == (0, {})
    assert "answers; its dashboard is at http" in findings(result, "ok")["daemon"]


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ({"allowed_keys": ["another"]}, "credentials", "renew"),
        ({"error_share": 1}, "store", "throttling"),
        ({"down": True}, "store", "Check the endpoint"),
        ({}, "store", "no data at"),
    ],
)
def test_the_doctor_names_a_stores_problem(node, store, prefix, cli, fault, check, words):
    store.configure(**fault)
    result = cli("doctor", prefix, "--json")
    assert result.code == 1
    assert words in findings(result, "problem")[check]


def test_the_doctor_measures_a_slow_store(node, store, prefix, cli, monkeypatch):
    monkeypatch.setattr("tiercache._cli.doctor.store._RATE_READS", 16)
    monkeypatch.setattr("tiercache._cli.doctor.store._LATENCY_READS", 1)
    put_files(store, prefix, 2)
    store.configure(latency_seconds=0.25)
    result = cli("doctor", prefix, "--json")
    found = (findings(result, "advice") | findings(result, "problem"))["latency"]
    assert int(re.match(r"[\d,]+", found)[0].replace(",", "")) >= 250
    assert "tiercache warm" in found


@pytest.mark.parametrize(
    ("flags", "check", "words"),
    [
        (["--ram-limit", "900TiB"], "limits", "Lower TIERCACHE_RAM_LIMIT"),
        (["--disk-limit", "900PiB"], "limits", "Lower TIERCACHE_DISK_LIMIT"),
        (["--cache-dir", f"{__file__}/cache"], "directory", "is a file"),
        (["--profile", "absent"], "credentials", "AWS_PROFILE"),
        (["--prices", "cheap"], "settings", "TIERCACHE_PRICES"),
    ],
)
def test_the_doctor_says_which_setting_to_change(make_node, cli, flags, check, words):
    make_node()
    result = cli("doctor", "--json", *flags)
    assert result.code == 1
    assert words in findings(result, "problem")[check]


def test_the_doctor_sees_a_daemon_that_differs_or_is_missing(node, cli, monkeypatch, tmp_path):
    assert (
        "the running daemon has 256.0 MiB"
        in findings(cli("doctor", "--json", "--ram-limit", "1GiB"), "problem")["limits"]
    )
    monkeypatch.setenv("TIERCACHE_AUTOSTART", "false")
    monkeypatch.setenv("TIERCACHE_RAM_LIMT", "1GiB")
    result = cli("doctor", "--json", "--cache-dir", tmp_path)
    assert "tiercache serve" in findings(result, "problem")["daemon"]
    assert "Use TIERCACHE_RAM_LIMIT" in findings(result, "advice")["settings"]


def test_the_doctor_names_an_extra_that_the_data_needs(node, store, prefix, cli, monkeypatch):
    monkeypatch.setattr(extras, "is_installed", lambda name: name != "pyarrow")
    store.put(prefix + "part-0.parquet", b"PAR1")
    assert "pip install 'tiercache[parquet]'" in findings(cli("doctor", prefix, "--json"), "problem")["extras"]


@pytest.mark.parametrize("arguments", [["stats"], ["cost", "--json"], ["verify"], ["evict", "--all"], ["ls"]])
def test_a_mistyped_directory_is_refused_and_not_made(cli, tmp_path, arguments):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/daemon.lock").touch()
    for mistyped in (tmp_path / "cahce", tmp_path):
        result = cli(*arguments, "--cache-dir", mistyped)
        assert (result.code, result.out) == (2, "")
        assert f"did you mean {tmp_path / 'cache'}?" in result.err
    assert os.listdir(tmp_path) == ["cache"]


def test_other_commands_say_that_there_is_no_cache(store, prefix, cli, tmp_path, monkeypatch):
    put_files(store, prefix, 1)
    for arguments in (["status"], ["stop"], ["doctor"], ["estimate", prefix]):
        result = cli(*arguments, "--cache-dir", tmp_path / "absent")
        assert "absent does not exist" in result.out + result.err
    monkeypatch.setenv("TIERCACHE_DIR", str(tmp_path / "unused"))
    result = cli("cost")
    assert (result.code, "empty" in result.out) == (0, False)
    assert "unused does not exist: check TIERCACHE_DIR" in result.err


def test_help_has_whole_summaries_and_short_groups_of_explained_flags(cli):
    overview = " ".join(cli("--help").out.split())
    for name, command in commands.commands.items():
        assert " ".join(command.help.split("\n\n")[0].split()) in overview
        text = cli(name, "--help").out
        flags = [one for one in command.params if one.param_type_name == "option" and not one.hidden]
        assert [one.name for one in flags if not one.help or one.opts[-1] not in text] == [], name
        assert max(len(re.findall(r"^  -", part, re.MULTILINE)) for part in text.split("\n\n")) <= 16, name


@pytest.mark.slow
def test_completion_works_in_bash_as_the_manual_says():
    (line,) = re.findall(r"`(eval [^`]*bash_source[^`]*)`", (ROOT / "docs/commands.md").read_text())
    script = f"""{line}
        try() {{ COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=(); _tiercache_completion tiercache; }}
        try tiercache doc; echo "${{COMPREPLY[@]}}"
        try tiercache warm --dry; echo "${{COMPREPLY[@]}}"
    """
    program("tiercache")
    environment = os.environ | {"PATH": SEARCH_PATH, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    result = subprocess.run([program("bash"), "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["doctor", "--dry-run"], result.stderr


def test_warm_and_evict_start_without_the_engine_or_other_commands():
    program = "import sys; from tiercache._cli.main import cli; cli.commands['warm'], cli.commands['evict']; "
    program += "print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "tiercache._cli.warm" in loaded
    assert not {"tiercache._engine.flights", "tiercache._origins.transport", "tiercache._cli.estimate"} & {*loaded}
