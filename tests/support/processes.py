import subprocess
import sys
import textwrap
import threading


def run_python(program, timeout=200):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("petastorm_repeat")}


def run_file(path, *arguments, timeout=280, **options):
    command = [sys.executable, str(path), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)
