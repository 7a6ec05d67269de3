import gc
import subprocess
import sys
import textwrap
import threading
import time


def run_python(program, timeout=200):
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("petastorm_repeat")}


def threads_left(before):
    """Our threads that are not among `before`, once garbage readers have had time to end theirs."""
    for _ in range(300):
        gc.collect()
        if not our_threads() - before:
            break
        time.sleep(0.1)
    return our_threads() - before


def run_file(path, *arguments, timeout=280, **options):
    command = [sys.executable, str(path), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False, **options)
