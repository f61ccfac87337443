"""Starts the tests' daemons in a tenth of the time, by forking a process that has imported the daemon already.

It takes the place of the program that a client runs to start a daemon. Each environment gets a parent of its own,
so a daemon inherits what it would have.
"""

import hashlib
import json
import os
import resource
import select
import signal
import socket
import sys


def program(folder):
    """For `autostart._LAUNCHER`. The parents keep their files in `folder`, and end with this process."""
    return f"import runpy; runpy.run_path({__file__!r})['launch']({str(folder)!r}, {os.getpid()})"


def _digest(*facts):
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def remembering(run_helper, folder):
    """`run_helper`, which asks botocore only once about the dummy keys, where no file could change its answer."""

    def run(identity, topic, question):
        variables = identity.environment
        has_files = any(os.path.exists(value) for name, value in variables.items() if name.endswith("_FILE"))
        if topic != "aws" or variables.get("AWS_ACCESS_KEY_ID") != "testing" or has_files:
            return run_helper(identity, topic, question)
        path = f"{folder}/{_digest(identity.key, question)}.json"
        try:
            with open(path) as file:
                return json.load(file)
        except (FileNotFoundError, json.JSONDecodeError):  # or another process is writing it
            if "error" not in (answer := run_helper(identity, topic, question)):
                with open(path, "w") as file:
                    json.dump(answer, file)
            return answer

    return run


def launch(folder, owner_pid):
    """Hand this process's environment and output to a new daemon, first starting its parent if there is none."""
    inherited = [pair for pair in sorted(os.environ.items()) if not pair[0].startswith(("TIERCACHE_", "PYTEST_"))]
    name = _digest(inherited, sys.argv[1:], resource.getrlimit(resource.RLIMIT_NOFILE))
    os.chdir(folder)  # a socket's path must be short
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        if is_first := bool(connection.connect_ex(name)):
            listener.bind(own := os.urandom(8).hex())
            listener.listen()
            connection.connect(own)
            os.rename(own, name)
        socket.send_fds(connection, [json.dumps(dict(os.environ)).encode()], [1, 2])
    os.chdir("/")
    if is_first and not os.fork():
        _be_parent(listener, folder, owner_pid)


def _be_parent(listener, folder, owner_pid):
    sys.path[:] = sys.argv[1:]
    from tiercache._base import linux
    from tiercache._daemon import __main__ as daemon
    from tiercache._daemon import peering
    from tiercache._origins import credentials
    from tiercache._peers import peer

    credentials.run_helper = remembering(credentials.run_helper, folder)
    daemon._hang_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    owner = linux.open_process(owner_pid)
    while owner not in select.select([owner, listener], [], [])[0]:
        with listener.accept()[0] as connection:
            environment, outputs, _, _ = socket.recv_fds(connection, 1 << 20, 2)
        if is_daemon := environment and not os.fork():
            for number, fd in enumerate(outputs, start=1):
                os.dup2(fd, number)
        for fd in outputs:
            os.close(fd)
        if is_daemon:
            listener.close()
            os.close(owner)
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.environ.clear()
            os.environ.update(json.loads(environment))
            if os.environ.get("PATIENT_PEERS"):
                peer._LATE_TICKS = peer._FRUITLESS_TICKS = 400
                peering._SENDING_SECONDS = peering._STUCK_SECONDS = 100
            daemon.main()
            return
