"""Which users the dashboard answers."""

import socket

import pytest

from tests.daemon.security.test_who_gets_in import STATUS
from tests.dashboard.web import get, url_of
from tiercache._dashboard.access import socket_owner

PATHS = ["/", "/state.json", "/metrics", "/healthz"]
ASK = """
import http.client
result = []
for path in {paths}:
    connection = http.client.HTTPConnection({host!r}, {port})
    connection.request("GET", path, headers={{"Host": "localhost:8000"}})
    result.append(connection.getresponse().status)
    connection.close()
"""
# What sshd does for `ssh -L`: a process of the user who logged in connects, and passes the bytes on.
TUNNEL = """
import socket, threading
listener = socket.create_server(("127.0.0.1", 0))
def relay():
    with listener, listener.accept()[0] as near, socket.create_connection(("127.0.0.1", {port})) as far:
        far.sendall(near.recv(65536))
        near.sendall(far.makefile("rb").read())
threading.Thread(target=relay).start()
result = listener.getsockname()[1]
"""


def port_of(url):
    return int(url.rpartition(":")[2])


def statuses(user, url, host="127.0.0.1"):
    return set(user.do(ASK.format(paths=PATHS, host=host, port=port_of(url))))


@pytest.fixture
def shared_url(machine):
    return machine.alice.do(STATUS.replace("'pid'", "'dashboard_url'"))


def test_the_default_port_answers_the_owner_root_and_the_group(machine, shared_url):
    assert [statuses(user, shared_url) for user in (machine.owner, machine.alice, machine.bob)] == [{200}] * 3
    assert {get(shared_url, path).status for path in PATHS} == {200}
    assert statuses(machine.outsider, shared_url) == {403}


def test_without_a_group_no_other_user_is_answered(machine, node):
    assert statuses(machine.alice, url_of(node)) == {403}


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="there is no IPv6")
def test_an_ipv6_socket_is_known_too(machine, shared_url):
    assert statuses(machine.bob, shared_url, "::ffff:127.0.0.1") == {200}
    assert statuses(machine.outsider, shared_url, "::ffff:127.0.0.1") == {403}


def test_a_tunnel_has_the_rights_of_its_user(machine, shared_url):
    ports = [user.do(TUNNEL.format(port=port_of(shared_url))) for user in (machine.owner, machine.outsider)]
    answered, refused = (get(f"http://127.0.0.1:{port}", "/state.json") for port in ports)
    assert (answered.status, refused.status) == (200, 403)
    assert "TIERCACHE_LISTEN" in refused.text


def test_an_address_that_was_set_answers_everyone(machine, make_node):
    assert statuses(machine.outsider, url_of(make_node(listen="127.0.0.1:0"))) == {200}


def test_a_closed_socket_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        ends = client.getsockname(), server.getsockname()
        assert socket_owner(*ends) is not None
        client.close()
        assert socket_owner(*ends) is None
