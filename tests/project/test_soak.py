import gc
import json
import random
import threading
from itertools import islice

import psutil
import pyarrow as pa
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_petastorm_dataset, make_reader
from tests.support.datasets import ids_of, write_ids

ROWS = 120


class Planted(Exception):
    pass


@pytest.mark.slow
def test_a_thousand_epochs_with_faults_peeks_and_restarts(tmp_path):
    url = write_ids(tmp_path / "data", [30, 1, 17, 42, 30], blob=lambda i: bytes([i]) * 4000)
    chance, failing_ids = random.Random(0), set()
    part, hidden = tmp_path / "data" / "part-00003.parquet", tmp_path / "hidden"

    def may_fail(row):
        if row["id"] in failing_ids:
            raise Planted
        return row

    def open_reader():
        options = {"shuffle_buffer_size": 40, "workers_count": chance.randint(1, 4), "seed": 0}
        if chance.random() < 0.3:
            return make_batch_reader(url, batch_size=7, **options)
        return make_reader(url, transform_spec=TransformSpec(may_fail), **options)

    def finish_epoch(reader, faults):
        ids = []
        while not reader.last_row_consumed:
            event = chance.choice(["none", "none", "restart", "transform", "file"])
            failing_ids.update([chance.randrange(ROWS)] * (event == "transform"))
            if event == "file":
                part.rename(hidden)
            try:
                for element in islice(reader, chance.randrange(150)):
                    ids += ids_of([element])
            except (Planted, OSError):
                faults.append(event)
            if event != "none" and not reader.last_row_consumed:
                state = json.dumps(reader.state_dict())
                reader.__exit__(None, None, None)
                reader = None
            failing_ids.clear()
            if event == "file":
                hidden.rename(part)
            if reader is None:
                reader = open_reader()
                reader.load_state_dict(json.loads(state))
        return reader, ids

    reader, faults, orders, usage = open_reader(), [], set(), []
    for epoch in range(1000):
        if chance.random() < 0.3:
            reader.reset()
            next(reader)
        reader.set_epoch(epoch)
        if epoch % 20 == 7:
            dataset = make_petastorm_dataset(reader)
            next(iter(dataset))
            reader.set_epoch(epoch)
            ids = ids_of(dataset)
        else:
            reader, ids = finish_epoch(reader, faults)
        assert sorted(ids) == list(range(ROWS)), f"epoch {epoch}"
        orders.add(hash(tuple(ids)))
        if epoch % 200 == 199:
            reader.__exit__(None, None, None)
            gc.collect()
            usage.append(
                (psutil.Process().memory_info().rss, pa.total_allocated_bytes(), threading.active_count())
            )
            reader = open_reader()
    assert len(orders) == 1000
    assert min(faults.count("transform"), faults.count("file")) > 20
    (rss, arrow, threads), (last_rss, last_arrow, last_threads) = usage[0], usage[-1]
    # An epoch is 0.5 MB, so keeping one in five would show.
    assert last_rss - rss < 80 << 20
    assert last_arrow - arrow < 2 << 20
    assert last_threads <= threads
