"""An error of the user's code keeps its type and its message, and says where it was raised."""

import re
import sys

import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader
from petastorm_repeat.predicates import in_lambda
from tests.support.datasets import write_ids


class Corrupt(LookupError):
    pass


def check(number):
    if number == 27:
        raise Corrupt("no such picture")
    return True


def check_row(row):
    check(row["id"])
    return row


def check_frame(frame):
    frame["id"].map(check)
    return frame


@pytest.fixture
def url(tmp_path):
    return write_ids(tmp_path, [6] * 6)


@pytest.mark.parametrize("pool", ["thread", "dummy", pytest.param("process", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "options", "rows"),
    [
        (make_reader, {"transform_spec": TransformSpec(check_row)}, "row 3"),
        (make_reader, {"predicate": in_lambda(["id"], check)}, "row 3"),
        (make_batch_reader, {"predicate": in_lambda(["id"], check)}, "row 3"),
        (make_batch_reader, {"transform_spec": TransformSpec(check_frame)}, "rows 0 to 5"),
    ],
)
def test_the_file_and_the_row_are_named(url, make, options, rows, pool):
    with (
        make(url, reader_pool_type=pool, workers_count=1, shuffle_buffer_size=20, **options) as reader,
        pytest.raises(LookupError) as caught,
    ):
        list(reader)
    assert (type(caught.value).__name__, str(caught.value)) == ("Corrupt", "no such picture")
    (note,) = caught.value.__notes__
    assert re.fullmatch(rf"It was raised on {rows} of row group 1 of .*part-00003\.parquet\.", note)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python prints notes from 3.11 on")
def test_the_place_reaches_tensorflow(url):
    from petastorm_repeat import make_petastorm_dataset  # At the top, each worker process would import it.

    dataset = make_petastorm_dataset(make_reader(url, transform_spec=TransformSpec(check_row)))
    with pytest.raises(Exception, match=r"(?s)no such picture.*row 3 of row group 1 of"):
        list(dataset)
