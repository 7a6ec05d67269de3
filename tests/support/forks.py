"""Programs in processes of their own, forked from one that has imported their framework.

That saves five seconds each. Use `processes.py` where a fresh interpreter is the point, or where a variable
such as KERAS_BACKEND must be set before the import.
"""

import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TENSORFLOW = ("tensorflow",)
TORCH = ("torch._dynamo", "accelerate", "lightning", "transformers.trainer")  # Optimizers import dynamo.


@functools.cache
def _server(modules):
    """It ends when this process closes the pipe."""
    command = [sys.executable, "-m", "tests.support.fork_server", *modules]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def run_forked(modules, *arguments, cwd=".", timeout=280):
    """As `python ARGUMENTS`, which are a file's path or "-m" and a module, and then the program's own."""
    server, arguments = _server(modules), list(map(str, arguments))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = {name: f"{scratch}/{name}" for name in ("stdout", "stderr")}
        request = {"folder": os.path.abspath(cwd), "environment": dict(os.environ), "arguments": arguments}
        child = None
        try:
            server.stdin.write(json.dumps(request | outputs).encode() + b"\n")
            child = int(server.stdout.readline())
            if not select.select([server.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(arguments, timeout)
            status = int(server.stdout.readline())
        except BaseException:  # The next program would get this one's answers.
            if child:
                os.kill(child, signal.SIGKILL)
            server.kill()
            _server.cache_clear()
            raise
        texts = [Path(path).read_text(errors="replace") for path in outputs.values()]
    return subprocess.CompletedProcess(arguments, status, *texts)


def framework_of(program):
    """A guess from its text. A wrong one only costs time."""
    if re.search(r"tensorflow|make_(petastorm|parquet|tf)_dataset", program):
        return TENSORFLOW
    return TORCH if "torch" in program else ()
