import os
import time

import pytest

import tiercache
from tests.daemon.security.users import ALICE, OWNER, TEAM

STATUS = "result = tiercache.Cache({}).client.status()['pid']"


def test_primary_and_supplementary_members_get_in_and_nobody_else(machine):
    assert machine.alice.do(STATUS) == machine.bob.do(STATUS) == machine.daemon.pid
    assert "is closed to this user: join" in machine.outsider.do(STATUS)


def test_both_sides_check_the_peer_whatever_the_files_modes(machine):
    machine.dir.chmod(0o711)
    machine.socket.chmod(0o666)
    try:
        assert "belongs to another user" in machine.outsider.do(STATUS)
        assert "is not in it" in machine.outsider.do(STATUS, TIERCACHE_GROUP=str(TEAM))
        assert "belongs to another user" in machine.alice.do(STATUS, TIERCACHE_GROUP=str(ALICE))
    finally:
        machine.dir.chmod(0o710)
        machine.socket.chmod(0o660)


def test_a_member_needs_and_has_nothing_but_the_socket(machine, store, prefix):
    store.put_many({f"{prefix}{number}.txt": b"sample %d" % number for number in range(3)})
    work = f"""
data = tiercache.dataset({prefix!r}, format="files")
data.save(os.path.expanduser("~/saved.tiercache"))
cache = tiercache.connect()
with cache.local({prefix + "1.txt"!r}) as path:
    result = [len(data), len(tiercache.dataset(os.path.expanduser("~/saved.tiercache"))), open(path).read()]
result += [b"sample 2" in data[2].values(), len(cache.client.ledger()) > 0]
result += [not cache.client.connect()]
"""
    assert machine.alice.do(work) == [3, 3, "sample 1", True, True, False]
    assert machine.alice.do(f"os.listdir({str(machine.dir)!r})").startswith("PermissionError")
    assert [path for path in machine.dir.rglob("*") if path.stat().st_mode & 0o077] == [machine.socket]


def test_a_member_cannot_stop_the_daemon(machine):
    assert "only that user or root" in machine.bob.do("tiercache.Cache({}).client.stop_daemon()")
    asked = "control.ask(tiercache.Cache({}).client.connector, messages.Stop(), replies.Done)"
    assert "only that user or root" in machine.bob.do(asked)
    assert machine.bob.do(STATUS) == machine.daemon.pid


def test_a_members_files_must_be_sealed_and_reach_no_other_user(machine):
    start = """
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.linux import memory_file
client = tiercache.connect().client
"""
    look = start + "result = client.get_metadata('note') is not None"
    unsealed = "client.connector.call(messages.Put('note'), replies.Done, memory_file(''))"
    assert "must be a sealed memfd" in machine.alice.do(start + unsealed)
    assert machine.alice.do(start + "client.put_metadata('note', ArrayFile.build({}, {}))") is None
    assert [user.do(look) for user in (machine.alice, machine.bob)] == [True, False]


def test_a_members_large_table_goes_to_the_disk_tier_where_it_cannot_change_it(machine):
    code = """
import os
import numpy as np
from tiercache._base.arrayfile import ArrayFile
client = tiercache.connect().client
with client.opening():
    file = client.get_or_make_metadata("large", lambda: ArrayFile.build({}, {"a": np.arange(1 << 20)}))
path = f"/proc/self/fd/{file.fd}"
result = [int(file.arrays["a"][-1]), "/shelf/" in os.readlink(path), os.access(path, os.W_OK)]
"""
    assert machine.alice.do(code) == [(1 << 20) - 1, True, False]


@pytest.mark.slow
def test_a_member_reads_on_without_the_daemon_and_starts_none_in_its_place(machine, store, prefix):
    store.put_many({prefix + "a": b"first", prefix + "b": b"second"})
    variables = machine.keys("bobs") | {"TIERCACHE_DIR": str(machine.dir)}
    assert machine.bob.do("cache = tiercache.connect()", **variables) is None
    machine.daemon.terminate()
    machine.daemon.wait()
    try:
        assert machine.bob.do(f"result = cache.read({prefix + 'a'!r}).decode()") == "first"
        assert not machine.socket.exists()
        assert (machine.bob.home / ".cache/tiercache/ledger.sqlite").exists()
    finally:
        machine.serve()
        machine.bob.do("tiercache.connect()", **variables)
    deadline = time.monotonic() + 60
    while machine.bob.do("result = not cache.client.connect()"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert machine.bob.do(f"result = cache.read({prefix + 'b'!r}).decode()") == "second"
    assert {request.access_key for request in store.log()} == {"bobs"}


def test_users_with_default_settings_do_not_collide(machine):
    users = machine.outsider, machine.bob
    try:
        pids = [user.do(f"tiercache.connect()\n{STATUS}", TIERCACHE_SOCKET="") for user in users]
        assert [os.stat(f"/proc/{pid}").st_uid for pid in pids] == [user.uid for user in users]
        for user in users:
            directory = user.home / ".cache/tiercache"
            assert not [path for path in (directory, *directory.rglob("*")) if path.stat().st_mode & 0o077]
        theirs = {"TIERCACHE_SOCKET": "", "TIERCACHE_DIR": str(machine.dir)}
        assert "belongs to another user" in machine.alice.do("tiercache.Cache({}).client.connector.dial()", **theirs)
    finally:
        for user in users:
            user.do("tiercache.Cache({}).client.stop_daemon()", TIERCACHE_SOCKET="")


def test_a_daemon_must_be_in_its_group(machine):
    home = "from tiercache._daemon.home import Home; Home(tiercache.Cache({}).client.settings)"
    assert f"not in the group {OWNER}" in machine.alice.do(home, TIERCACHE_GROUP=str(OWNER))


def test_an_unknown_group_is_named(tmp_path):
    with pytest.raises(tiercache.ConfigError, match="no group 'no-such-team': set TIERCACHE_GROUP"):
        tiercache.connect(dir=tmp_path, group="no-such-team")
