"""Trains in a process that SIGKILL ends at each of the given steps, and starts it again each time.

Arguments: "loop" or "keras", the dataset, a folder, and the steps. `log.jsonl` gets a line for each start and
each step. Each run is a new process with a new, unseeded reader, forked to import TensorFlow only once.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import keras
import tensorflow as tf

from petastorm_repeat import make_petastorm_dataset, make_reader
from petastorm_repeat.callbacks import ResumeEpoch
from tests.support.keras_models import as_example, recording_model

EPOCHS, SAVE_EVERY = 3, 4
KIND, URL, FOLDER, *KILL_STEPS = sys.argv[1:]


def log(**entry):
    with Path(FOLDER, "log.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)


def log_step(step, ids, kill_step):
    log(step=step, ids=ids)
    if step == kill_step:
        os.kill(os.getpid(), signal.SIGKILL)


def batches(reader):
    return make_petastorm_dataset(reader).shuffle(30).batch(8).map(as_example)


def own_loop(kill_step):
    reader = make_reader(URL)
    iterator = iter(batches(reader).repeat(EPOCHS).prefetch(2))
    step, total = tf.Variable(0), tf.Variable(0.0)
    checkpoint = tf.train.Checkpoint(step=step, total=total, iterator=iterator)
    manager = tf.train.CheckpointManager(checkpoint, FOLDER, max_to_keep=1)
    manager.restore_or_initialize()
    log(start=int(step))
    for features, _ in iterator:
        log_step(int(step), [int(i) for i in features.numpy()[:, 0]], kill_step)
        total.assign_add(tf.reduce_sum(features))
        if step.assign_add(1) % SAVE_EVERY == 0:
            manager.save()
    log(total=float(total))


def keras_fit(kill_step):
    def record(ids):
        log_step(steps[-1], ids, kill_step)
        steps.append(steps[-1] + 1)

    def start(_):
        steps.append(int(model.optimizer.iterations.numpy()))
        log(start=steps[0])

    steps, model, dataset = [], recording_model(record), batches(make_reader(URL)).prefetch(2)
    backup = keras.callbacks.BackupAndRestore(os.path.join(FOLDER, "backup"), save_freq=SAVE_EVERY)
    callbacks = [backup, ResumeEpoch(dataset, backup), keras.callbacks.LambdaCallback(on_train_begin=start)]
    model.fit(dataset, epochs=EPOCHS, verbose=0, callbacks=callbacks)
    log(updates=int(model.optimizer.iterations.numpy()))


for kill_step in [*map(int, KILL_STEPS), None]:
    train = own_loop if KIND == "loop" else keras_fit
    process = multiprocessing.get_context("fork").Process(target=train, args=(kill_step,))
    process.start()
    process.join()
    log(status=process.exitcode)
