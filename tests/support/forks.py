"""Programs in processes of their own, forked from one that has imported their framework.

That saves five seconds each. Use `processes.py` where a fresh interpreter is the point, or where a variable
such as KERAS_BACKEND must be set before the import.
"""

import contextlib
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


def run_forked(modules, *arguments, **options):
    """As `python ARGUMENTS`, which are a file's path or "-m" and a module, and then the program's own."""
    return run_together(modules, [(arguments, {})], **options)[0]


def run_together(modules, programs, cwd=".", timeout=280):
    """Each program is its arguments, and the variables to add to its environment."""
    server, children = _server(modules), []
    with tempfile.TemporaryDirectory() as scratch:
        requests = [
            {
                "folder": os.path.abspath(cwd),
                "environment": os.environ | variables,
                "outputs": [f"{scratch}/{number}.{name}" for name in ("out", "err")],
                "arguments": list(map(str, arguments)),
            }
            for number, (arguments, variables) in enumerate(programs)
        ]
        try:
            server.stdin.write(json.dumps(requests).encode() + b"\n")
            children = json.loads(server.stdout.readline())
            if not select.select([server.stdout], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(requests[0]["arguments"], timeout)
            statuses = json.loads(server.stdout.readline())
        except BaseException:  # The next program would get this one's answers.
            for child in children:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            server.kill()
            _server.cache_clear()
            raise
        return [
            subprocess.CompletedProcess(each["arguments"], status, *map(_text, each["outputs"]))
            for each, status in zip(requests, statuses, strict=True)
        ]


def _text(path):
    return Path(path).read_text(errors="replace")


def framework_of(program):
    """A guess from its text. A wrong one only costs time."""
    if re.search(r"tensorflow|make_(petastorm|parquet|tf)_dataset", program):
        return TENSORFLOW
    return TORCH if "torch" in program else ()
