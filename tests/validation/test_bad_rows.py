from itertools import islice

import pytest

from petastorm_repeat import EpochValidator, TransformSpec, make_reader
from petastorm_repeat.validation import EpochReport
from tests.support.datasets import write_ids
from tests.support.reports import saved

pytestmark = pytest.mark.filterwarnings("ignore:Row .* reader.bad_rows")
REFUSING = TransformSpec(lambda row: row if row["id"] not in (2, 17) else None)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("ids"), [7, 3, 8, 5], name="row {}".format)


@pytest.mark.parametrize("keep", ["samples", "digest"])
@pytest.mark.parametrize("policy", ["skip", "pad"])
@pytest.mark.parametrize(
    ("key", "bad"), [("name", ["row 17", "row 2"]), ("row", [2, 17]), (lambda row: row.id, [2, 17])]
)
def test_bad_rows_are_reported_apart_from_lost_ones(url, tmp_path, key, bad, policy, keep):
    def report(index, loses):
        options = {"transform_spec": REFUSING, "on_bad_row": policy, "row_id_field": "row"}
        reader = make_reader(url, cur_shard=index, shard_count=2, **options)
        validator = EpochValidator(key, reader, keep=keep)
        list(validator.watch(row for row in reader if row.id != loses))
        return validator.report()

    right, wrong = ([report(index, loses) for index in range(2)] for loses in (None, 20))
    merged = EpochReport.merge(saved(tmp_path, right))
    assert [each.ok for each in (*right, merged)] == [True] * 3
    assert (merged.epochs[0].bad_rows, merged.epochs[0].missing) == (bad, [])
    assert "apart from up to 2 bad rows" in str(merged)
    (epoch,) = EpochReport.merge(wrong).epochs
    assert (wrong[1].ok, epoch.ok, epoch.bad_rows, len(epoch.missing)) == (False, False, bad, 1)


def test_a_state_remembers_those_before_a_restart(url):
    options = {"transform_spec": REFUSING, "on_bad_row": "pad", "shuffle_row_groups": False}
    old, new = (make_reader(url, reader_pool_type="dummy", **options) for _ in range(2))
    before, after = EpochValidator("id", old), EpochValidator("id", new)
    list(islice(before.watch(old), 12))
    new.load_state_dict(old.state_dict()), after.load_state_dict(before.state_dict())
    list(after.watch(new))
    assert (len(new.bad_rows), after.report().ok, after.report().epochs[0].bad_rows) == (1, True, [2, 17])
