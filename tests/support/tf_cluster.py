"""Runs the workers of a TensorFlow job as processes on this machine."""

import contextlib
import json
import socket

from tests.support.forks import TENSORFLOW, run_together


def _loopback_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def run_workers(count, arguments_of):
    """Each worker's exit status and output. `arguments_of(index)` gives its arguments to Python."""
    cluster = {"worker": _loopback_addresses(count)}

    def variables(index):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        return {"TF_CONFIG": json.dumps(config)} if count > 1 else {}

    workers = run_together(TENSORFLOW, [(arguments_of(index), variables(index)) for index in range(count)])
    return [(done.returncode, done.stdout + done.stderr) for done in workers]
