import warnings

import numpy as np
import pytest

from petastorm_repeat import TransformSpec, make_batch_reader, make_reader, mix
from petastorm_repeat.errors import DataReadError, DecodeFieldError, TooManyBadRowsError
from tests.support.datasets import ids_of, write_ids
from tests.support.images import file_of, picture
from tests.support.resuming import assert_resumes_everywhere, through_json

pytestmark = pytest.mark.filterwarnings("ignore:Row .* reader.bad_rows")
BAD = [0, 7, 8, 9, 20]  # The first row, and a whole row group.
GOOD = [i for i in range(23) if i not in BAD]
IMAGES = {"decode_images": {"image": (2, 2)}}


def refusing(values):
    if np.isin(values["id"], BAD).any():
        raise KeyError("no such user")
    return values


CAUSES = {
    "an image": (make_reader, IMAGES, "cannot decode the image"),
    "images in batches": (make_batch_reader, {**IMAGES, "batch_size": 4}, "cannot decode the image"),
    "a row transform": (make_reader, {"transform_spec": TransformSpec(refusing)}, "KeyError: 'no such user'"),
    "a batch transform": (make_batch_reader, {"transform_spec": TransformSpec(refusing)}, "no such user"),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    def image(i):
        return b"broken" if i in BAD else file_of(picture(2 + i, 3), "PNG")

    return write_ids(tmp_path_factory.mktemp("ids"), [7, 3, 8, 5], image=image)


def real_ids(elements):
    return [int(i) for e in elements for i in np.ravel(e.id)[~np.ravel(getattr(e, "is_padding", e.id < 0))]]


@pytest.mark.parametrize("policy", ["skip", "pad"])
@pytest.mark.parametrize("cause", CAUSES)
def test_bad_rows_are_listed_and_warned_of_once(url, cause, policy):
    make, options, message = CAUSES[cause]
    reader = make(url, on_bad_row=policy, max_bad_rows=5, num_epochs=2, shuffle_rows=True, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        elements = list(reader)
    assert sorted(real_ids(elements)) == sorted(2 * GOOD)
    assert len(ids_of(elements)) == 2 * (23 if policy == "pad" else len(GOOD))
    assert reader.num_rows == (23 if policy == "pad" and cause != "a batch transform" else None)
    places = [(bad.file.rpartition("-")[2], bad.row) for bad in reader.bad_rows]
    assert places == [*(("00000.parquet", row) for row in BAD[:4]), ("00003.parquet", 2)]
    assert all(message in bad.cause for bad in reader.bad_rows)
    assert sum("reader.bad_rows" in str(each.message) for each in caught) == 1


def test_padding_keeps_the_ranks_in_step(url):
    options = {
        "shard_count": 2,
        "virtual_shards": 4,
        "shard_remainder": "pad",
        "seed": 0,
        "on_bad_row": "pad",
    }
    first, second = (list(make_reader(url, cur_shard=n, **options, **IMAGES)) for n in range(2))
    assert len(first) == len(second) == 12
    assert sorted(real_ids(first + second)) == GOOD


@pytest.mark.parametrize("policy", ["skip", "pad"])
def test_it_resumes_everywhere_bit_for_bit(url, policy):
    options = {"on_bad_row": policy, "shuffle_buffer_size": 9, "reader_pool_type": "dummy", **IMAGES}

    def resume(state):
        (reader := make_reader(url, **options)).load_state_dict(through_json(state))
        return reader

    first = make_reader(url, **options)
    assert_resumes_everywhere(
        lambda: (first, first.state_dict), resume, lambda row: (row.id, row.image.tobytes())
    )


@pytest.mark.parametrize("policy", ["skip", "pad"])
def test_one_too_many_is_an_error(url, policy):
    with pytest.raises(TooManyBadRowsError, match=r"max_bad_rows=4\. Row \d+ of .*parquet"):
        list(make_reader(url, on_bad_row=policy, max_bad_rows=4, **IMAGES))


@pytest.mark.parametrize("policy", ["skip", "pad"])
def test_a_failing_store_is_never_a_bad_row(tmp_path, policy):
    def fetch(row):
        raise ConnectionResetError

    url = write_ids(tmp_path, [5])
    readers = [
        make_reader(url, on_bad_row=policy, transform_spec=spec) for spec in (TransformSpec(fetch), None)
    ]
    with pytest.raises(ConnectionResetError):
        list(readers[0])
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(DataReadError):
        list(readers[1])
    assert readers[0].bad_rows == readers[1].bad_rows == []


def test_an_error_of_no_single_row_is_raised(url):
    def at_most_two(frame):
        assert len(frame) <= 2, "too many at once"
        return frame

    with pytest.raises(AssertionError, match="too many at once"):
        list(make_batch_reader(url, on_bad_row="skip", transform_spec=TransformSpec(at_most_two)))


def test_bucketing_by_a_bad_image_leaves_it_to_be_padded(url):
    from petastorm_repeat.pytorch import make_parquet_loader

    options = {"decode_images": {"image": None}, "pad_value": 0, "bucket_by": "image"}
    loader = make_parquet_loader(url, 4, on_bad_row="pad", **options)
    assert sorted(i for batch in loader for i in batch["id"][~batch["is_padding"]].tolist()) == GOOD
    assert not any("on_bad_row" in bad.cause for bad in loader.reader.bad_rows)
    with pytest.raises(DecodeFieldError, match=r"row \d+ of .*parquet"):
        list(make_parquet_loader(url, 4, **options))


@pytest.mark.slow
def test_processes_and_mixtures_list_them_too(url):
    reader = make_reader(url, on_bad_row="pad", reader_pool_type="process", workers_count=1, **IMAGES)
    with mix({"only": reader}, {"only": 1}) as mixture:
        assert sorted(real_ids(mixture)) == GOOD
        assert [bad.row_id for bad in mixture.bad_rows] == BAD


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_bad_row": "ignore"}, "one of 'raise'"),
        ({"on_bad_row": "skip", "virtual_shards": 2}, "Use on_bad_row='pad'"),
        ({"max_bad_rows": -1}, "at least 0"),
    ],
)
def test_bad_arguments(url, options, message):
    with pytest.raises(ValueError, match=message):
        make_reader(url, **options)
