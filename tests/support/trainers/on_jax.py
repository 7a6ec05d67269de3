import json

import jax

from petastorm_repeat import make_batch_reader
from tests.support.trainers.run import EPOCHS


def loop(run):
    train = jax.jit(lambda ids, is_padding: jax.numpy.where(is_padding, -1, ids))
    shard = {"cur_shard": run.rank, "shard_count": run.ranks, "virtual_shards": 4, "shard_remainder": "pad"}
    options = {"batch_size": run.batch_size, "num_epochs": EPOCHS, "shuffle_buffer_size": 20, "seed": 0}
    with make_batch_reader(run.url, **shard, **options) as reader:
        if run.checkpoint:
            reader.load_state_dict(json.loads(run.checkpoint.read_text()))
        steps = []
        for batch in reader:
            steps.append([i for i in train(batch.id, batch.is_padding).tolist() if i >= 0])
            if (path := run.saves(len(steps))) and run.rank == 0:
                path.write_text(json.dumps(reader.state_dict()))
    return steps


TRAINERS = {"loop": loop}
