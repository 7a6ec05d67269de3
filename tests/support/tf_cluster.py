"""Runs the workers of a TensorFlow job as processes on this machine."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile


def _loopback_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def run_workers(count, arguments_of, timeout=280):
    """Each worker's exit status and output. `arguments_of(index)` gives its arguments to Python."""
    cluster = {"worker": _loopback_addresses(count)}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config} if count > 1 else None
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, *map(str, arguments_of(index))]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(process.kill)
            workers.append((process, log))
        return [(process.wait(timeout), log.seek(0) or log.read()) for process, log in workers]
