"""Array and image fields of a stored schema, through the readers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from petastorm_repeat import make_batch_reader, make_petastorm_dataset, make_reader, write_dataset
from petastorm_repeat.codecs import CompressedImageCodec, CompressedNdarrayCodec, NdarrayCodec
from petastorm_repeat.errors import DecodeFieldError
from petastorm_repeat.unischema import Unischema, UnischemaField
from tests.support.column_types import columns_of, plain, tensor_values

pytestmark = pytest.mark.parametrize(
    "codec", [NdarrayCodec(), CompressedNdarrayCodec(), CompressedImageCodec("png")], ids=str
)

PIXELS = [np.full((2, 3), value, np.uint8) for value in range(6)]


def write(folder, codec, cells):
    schema = Unischema("Pixels", [UnischemaField("pixels", np.uint8, (2, 3), codec, True)])
    write_dataset(str(folder), schema, [{"pixels": cell} for cell in cells])
    return str(folder)


def decoding_batch_reader(url, **options):
    return make_batch_reader(url, decode_codecs=True, **options)


def test_null_cells_are_none_or_filled(codec, tmp_path):
    url = write(tmp_path, codec, [PIXELS[1], None])
    with make_reader(url) as rows, decoding_batch_reader(url) as batches:
        assert columns_of(rows)["pixels"] == plain(next(batches).pixels) == plain([PIXELS[1], None])
    for fill in (5, PIXELS[5]):
        with make_reader(url, fill_nulls={"pixels": fill}) as reader:
            tensors = columns_of(make_petastorm_dataset(reader), tensor_values)
        assert tensors == {"pixels": plain([PIXELS[1], PIXELS[5]])}
    with pytest.raises(ValueError, match=r"fill_nulls\['pixels'\].*\(2, 3\)"):
        make_reader(url, fill_nulls={"pixels": np.zeros(4, np.uint8)})


@pytest.mark.parametrize("make", [make_reader, decoding_batch_reader])
def test_a_corrupt_cell_names_file_column_and_row_even_after_a_shuffle(codec, make, tmp_path):
    url = write(tmp_path, codec, PIXELS)
    (path,) = tmp_path.glob("*.parquet")
    cells = pq.read_table(path)["pixels"].to_pylist()
    cells[4] = cells[4][:20]
    pq.write_table(pa.table({"pixels": cells}), path)
    words = rf"(?s)'pixels'.*row 4 of row group 0 of .*{path.name}"
    with make(url, shuffle_rows=True, seed=1) as reader:
        with pytest.raises(DecodeFieldError, match=words):
            list(reader)
        with pytest.raises(tf.errors.OpError, match=words):
            list(make_petastorm_dataset(reader).shuffle(6))
