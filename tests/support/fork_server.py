"""Imports the modules that its arguments name, and then forks the programs on each line of its input.

It never calls those modules, since a framework's threads would not survive the fork. A child ends as any
program does, with its exit handlers and its threads.
"""

import gc
import importlib
import json
import os
import runpy
import sys


def await_request():
    """Returns in each child. The server tells the children's ids, and then their exit statuses."""
    for line in sys.stdin:
        children = []
        for request in json.loads(line):
            if (child := os.fork()) == 0:
                return request
            children.append(child)
        print(children, file=answers)
        print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], file=answers)
    os._exit(0)


def become(folder, environment, outputs, arguments):
    answers.close()
    for number, path, mode in [(0, os.devnull, "rb"), (1, outputs[0], "wb"), (2, outputs[1], "wb")]:
        with open(path, mode) as file:
            os.dup2(file.fileno(), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()  # Python's own generator is seeded anew by the fork.
    if arguments[0] == "-m":
        sys.path[0], sys.argv[:] = folder, arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv[:] = os.path.dirname(arguments[0]), arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for name in ("numpy.random", "pandas", "pyarrow.parquet", *sys.argv[1:]):
        importlib.import_module(name)
    gc.freeze()  # Or each child would walk, and so copy, all the frameworks' objects.
    become(**await_request())
