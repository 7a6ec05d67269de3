import itertools

import pytest

from petastorm_repeat._order.ranges import CountedWindow, Range


@pytest.mark.parametrize("rows", [1, 2, 5, 7, 8, 20])
def test_the_rest_of_a_range_holds_the_rows_that_are_left_and_stays_inside_it(rows):
    window = CountedWindow(3, 10, rows)
    for start, stop in itertools.combinations(range(3, 11), 2):
        wanted = Range(None, start, stop)
        delivered = window.rows_in(wanted)
        for count in range(1, len(delivered) + 1):
            rest = window.rest_of(wanted, delivered.start + count)
            assert start <= rest.start <= rest.stop == stop
            assert list(window.rows_in(rest)) == list(delivered[count:])
