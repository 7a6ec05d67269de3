"""Keras 3, on the backend that KERAS_BACKEND names. It has no strategy for several workers, so each process
trains a model of its own on its shard, and all of them resume from the first one's backup."""

import shutil

import keras
import tensorflow as tf

from petastorm_repeat import make_parquet_dataset
from petastorm_repeat.callbacks import ResumeEpoch
from tests.support.keras_log import logging_model
from tests.support.trainers.run import EPOCHS, SAVED


def as_example(batch):
    ids = tf.cast(tf.where(batch["is_padding"], tf.constant(-1, tf.int64), batch["id"]), tf.float32)[:, None]
    return ids, ids


def fit(run):
    shard = {"cur_shard": run.rank, "shard_count": run.ranks, "virtual_shards": 4, "shard_remainder": "pad"}
    dataset = make_parquet_dataset(run.url, run.batch_size, shuffle_seed=1, shuffle_buffer_size=20, **shard)
    dataset, folder = dataset.map(as_example), run.folder / f"backup-{run.rank}"
    if run.checkpoint:
        shutil.copytree(run.checkpoint, folder)

    def keep_backup(batch, logs):
        if run.rank == 0 and (path := run.saves(len(backup.model.layers[0].steps()))):
            shutil.copytree(folder, path)

    backup = keras.callbacks.BackupAndRestore(str(folder), save_freq=99 if run.checkpoint or run.rank else 1)
    keeping = keras.callbacks.LambdaCallback(on_train_batch_end=keep_backup)
    model = logging_model(1)
    model.fit(
        dataset,
        epochs=EPOCHS,
        verbose=0,
        shuffle=False,
        callbacks=[backup, ResumeEpoch(dataset, backup), keeping],
    )
    return model.layers[0].steps()[SAVED[run.checkpoint.name] if run.checkpoint else 0 :]


TRAINERS = {keras.backend.backend(): fit}
