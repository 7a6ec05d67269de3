"""Any row function gives the same bits and the same errors with `vectorize=True` as with `fuse=False`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader

pytestmark = pytest.mark.slow

ROWS, WIDTH = 83, 6
as_written = tf.autograph.experimental.do_not_convert


def floats(tensor):
    return tf.cast(tensor, tf.float32)


def wide(column):
    return tf.expand_dims(floats(column), -1)


# Each makes new float32 values, WIDTH for each row, of the old ones and the row. All work on batches too.
SAME_ON_BATCHES = {
    "scale": lambda v, row: v / 255 * 0.3 - 1,
    "constants in a row": lambda v, row: v + 0.1 + 1e3 - 0.7,
    "normalise": lambda v, row: (v - tf.range(WIDTH, dtype=tf.float32) / 7) / (tf.ones(WIDTH) * 0.3),
    "divide": lambda v, row: v / wide(row["x"]) - tf.square(v),
    "float modulus": lambda v, row: v % 0.37 + v // 1.3,
    "clip": lambda v, row: tf.clip_by_value(-v, -0.5, 0.8),
    "round": lambda v, row: tf.round(v * 2) * tf.floor(v) - tf.math.ceil(tf.abs(v)),
    "narrow floats": lambda v, row: floats(tf.cast(v, tf.float16)) + floats(tf.cast(v, tf.bfloat16)),
    "half arithmetic": lambda v, row: floats(tf.cast(v, tf.float16) * 1.1 + 0.3),
    "fill gaps": lambda v, row: tf.where(tf.math.is_finite(v) & ~tf.math.is_nan(v), v, tf.zeros_like(v)),
    "compare": lambda v, row: tf.where((v > 0) | (v <= -1) | (v == 0.5), tf.ones_like(v), v),
    "one hot": lambda v, row: v + tf.one_hot(row["id"] % 9 - 1, WIDTH),
    "integers": lambda v, row: v * wide(tf.bitwise.bitwise_xor(row["id"] // 3, row["id"] * row["id"])),
    "text": lambda v, row: v + wide(row["word"] != "w3"),
    "flip": lambda v, row: tf.reverse(v, [-1]) - v[..., ::-1] / 2,
    "join": lambda v, row: tf.concat([v[..., 2:], v[..., :1], wide(row["x"])], -1),
    "stack": lambda v, row: tf.stack(tf.unstack(v, axis=-1)[::-1], -1),
    "count": lambda v, row: v + wide(tf.reduce_sum(tf.cast(v > 0, tf.int32), -1)),
    "any": lambda v, row: (
        v * wide(tf.reduce_any(v > 1, -1)) + wide(tf.reduce_max(tf.cast(v > 0, tf.int32), -1))
    ),
    "squeeze": lambda v, row: tf.squeeze(tf.expand_dims(v, -1), -1),
    "a constant's logarithm": lambda v, row: v * tf.math.log(tf.constant(3.0)),
    "tf.function": lambda v, row: tf.function(lambda v: v * 3 - 1, autograph=False)(v),
}
# They are right for a row. On a batch, they fail to be traced or they mix its rows.
FOR_ROWS = {
    "transpose": lambda v, row: tf.reshape(tf.transpose(tf.reshape(v, [2, 3])), [-1]),
    "pad": lambda v, row: tf.slice(tf.pad(v, [[1, 2]]), [2], [WIDTH]),
    "tile": lambda v, row: tf.tile(v[:2], [3]),
    "first": lambda v, row: v - v[0],
    "backwards": lambda v, row: v[::-1],
    "reverse": lambda v, row: tf.reverse(v, [0]),
    "size": lambda v, row: v * floats(tf.shape(v)[0]),
}
BY_ELEMENT = {
    "logarithm": lambda v, row: tf.math.log1p(tf.abs(v)),
    "sum of three": lambda v, row: v + wide(row["x"]) + tf.range(WIDTH, dtype=tf.float32) / 3 + v * 1.1,
    "product of three": lambda v, row: wide(row["x"]) * v * 1.7 * (tf.range(WIDTH, dtype=tf.float32) / 7),
    "to integers": lambda v, row: floats(tf.cast(v * 1e9, tf.int32)) + floats(tf.cast(v * 99, tf.uint8)),
    "hash": lambda v, row: v + wide(tf.strings.to_hash_bucket_fast(row["word"], 7)),
    "sign of zero": lambda v, row: 1 / tf.maximum(v, 0.0) + tf.maximum(v, wide(row["x"])),
    "root": lambda v, row: tf.sqrt(tf.abs(v)),
    "mean": lambda v, row: v - tf.reduce_mean(v),
    "sum of floats": lambda v, row: v / tf.reduce_sum(v, -1, keepdims=True),
    "noise": lambda v, row: v + tf.random.uniform([WIDTH], seed=1),
    "counter": lambda v, row: v + row["calls"].assign_add(1.0),
    "python": lambda v, row: v + tf.ensure_shape(tf.numpy_function(np.ones_like, [v], tf.float32), v.shape),
    "division by zero": lambda v, row: v + wide(7 // (row["id"] - 40)),
    "lookup out of range": lambda v, row: v + wide(tf.gather(tf.range(50), row["id"])),
    "not finite": lambda v, row: tf.debugging.check_numerics(v, "v"),
    "no number": lambda v, row: v + wide(tf.strings.to_number(row["word"])),
    "a hidden logarithm": lambda v, row: tf.function(tf.math.log, autograph=False)(v),
}
STEPS = SAME_ON_BATCHES | FOR_ROWS | BY_ELEMENT


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("rows")
    values = random.standard_normal(ROWS * WIDTH).astype(np.float32)
    values[random.choice(len(values), 25)] = np.tile([np.nan, np.inf, -np.inf, -0.0, 1e-40], 5)
    columns = {
        "id": np.arange(ROWS),
        "x": random.standard_normal(ROWS).astype(np.float32),
        "word": [f"w{number % 5}" for number in range(ROWS)],
        "v": pa.FixedSizeListArray.from_arrays(values, WIDTH),
    }
    pq.write_table(pa.table(columns), folder / "part.parquet", row_group_size=37)
    return str(folder)


def function_of(call, names):
    counter = tf.Variable(0.0)

    def function(row):
        row = row if isinstance(row, dict) else row._asdict()
        values = row["v"]
        for name in names:
            values = STEPS[name](values, {**row, "calls": counter})
        return {**row, "v": values} if call == "map" else values[1] > 0

    return as_written(function)


def outcome(url, calls, ending, *, batches=False, epochs=1, **options):
    """Each element as bytes, then the type of any error; and the explanation."""
    tf.random.set_seed(0)
    found = []
    make = make_batch_reader if batches else make_reader
    with make(url, shuffle_row_groups=False, num_epochs=epochs) as reader:
        dataset = make_petastorm_dataset(reader, **options)
        for call, names in calls:
            dataset = getattr(dataset, call)(function_of(call, names))
        dataset = dataset.unbatch() if batches else dataset
        dataset = dataset.batch(*ending) if ending else dataset
        found.append([(spec.shape, spec.dtype) for spec in tf.nest.flatten(dataset.element_spec)])
        try:
            found.extend(tf.nest.map_structure(bits, element) for element in dataset.as_numpy_iterator())
        except tf.errors.OpError as error:
            found.append(type(error))
        return found, dataset.explain() if options.get("fuse", True) else ""


def bits(values):
    values = np.asarray(values)
    # Which of the many NaNs an op gives is not defined.
    return (
        np.where(np.isnan(values), np.nan, values).tobytes() if values.dtype.kind == "f" else values.tolist()
    )


@pytest.mark.parametrize(
    "batches", [pytest.param(False, marks=pytest.mark.both), True], ids=["rows", "batches"]
)
@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_op_alone(url, name, batches):
    if name in ("transpose", "pad", "tile"):  # They cannot be traced on a batch.
        batches = False
    calls = [("map", [name])]
    ours, explanation = outcome(url, calls, (16,), batches=batches, vectorize=True)
    assert ours == outcome(url, calls, (16,), batches=batches, fuse=False)[0]
    assert ("vectorized" in explanation) == (name in SAME_ON_BATCHES or (name in FOR_ROWS and not batches))


# Mostly those that can be vectorised, or hardly any chain would be.
steps = st.lists(st.sampled_from([*SAME_ON_BATCHES, *FOR_ROWS] * 3 + [*BY_ELEMENT]), min_size=1, max_size=4)
endings = st.sampled_from([(), (1,), (16,), (16, True), (200,)])


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from(["map", "map", "filter"]), steps), min_size=1, max_size=3),
    endings,
    st.sampled_from([1, 2]),
)
def test_functions_of_rows(url, calls, ending, epochs):
    plain = outcome(url, calls, ending, epochs=epochs, fuse=False)[0]
    assert outcome(url, calls, ending, epochs=epochs, vectorize=True)[0] == plain
    assert outcome(url, calls, ending, epochs=epochs)[0] == plain


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from([*SAME_ON_BATCHES, "first", "backwards", "mean"]), min_size=1, max_size=4),
    endings,
)
def test_functions_of_batches(url, names, ending):
    plain = outcome(url, [("map", names)], ending, batches=True, fuse=False)[0]
    assert outcome(url, [("map", names)], ending, batches=True, vectorize=True)[0] == plain
