"""Runs one module's trainers on real processes. Usage: MODULE URL FOLDER.

Each run leaves FOLDER/TRAINER/RUN/RANK.json. A run is named "2" if it is whole on two processes, and
"2-first-1" if it goes on from that run's checkpoint on one.
"""

import gc
import importlib
import json
import logging
import multiprocessing
import os
import socket
import sys
import traceback
import warnings
from pathlib import Path

from petastorm_repeat.errors import PetastormWarning
from tests.support.trainers.run import SAVED, SAVED_IN_PAIRS, Run

module, url, root = importlib.import_module(f"{__package__}.{sys.argv[1]}"), sys.argv[2], Path(sys.argv[3])


def work(rank, ranks, port, runs):
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in place.items()})
    for trainer, name, checkpoint in runs:
        (folder := root / trainer / name).mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = {"steps": module.TRAINERS[trainer](Run(url, folder, rank, ranks, checkpoint))}
            except Exception:
                result = {"error": traceback.format_exc()}
        result["warnings"] = [str(each.message) for each in caught if each.category is PetastormWarning]
        (folder / f"{rank}.json").write_text(json.dumps(result))


def launch(ranks, runs):
    """Forked, so that the frameworks are imported once, and yet their global state is new."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=work, args=(rank, ranks, port, runs)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * ranks


def whole(ranks):
    return [(trainer, str(ranks), None) for trainer in module.TRAINERS if ranks in counts_of(trainer)]


def resumed(before, after):
    return [
        (trainer, f"{before}-{name}-{after}", checkpoint)
        for trainer in module.TRAINERS
        for name in SAVED | SAVED_IN_PAIRS
        if (before, after) in getattr(module, "MOVES", {}).get(trainer, [(before, after)])
        and (checkpoint := root / trainer / str(before) / name).exists()
    ]


def counts_of(trainer):
    return {before for before, _ in getattr(module, "MOVES", {}).get(trainer, [(1, 1), (2, 2)])}


gc.freeze()  # Or each forked process would walk, and so copy, all the frameworks' objects.
logging.disable(logging.WARNING)
os.environ["OMP_NUM_THREADS"] = "1"
launch(1, whole(1))
launch(2, whole(2))
launch(2, resumed(1, 2) + resumed(2, 2))
launch(1, resumed(1, 1) + resumed(2, 1))
