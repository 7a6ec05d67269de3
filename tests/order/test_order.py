"""The order, with no I/O. A row is its storage position."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from petastorm_repeat._order.addresses import Units
from petastorm_repeat._order.handover import take_over
from petastorm_repeat._order.maps.bucketing import bucketed_order
from petastorm_repeat._order.maps.shards import Part
from petastorm_repeat._order.maps.sliding import SlidingOrder
from petastorm_repeat._order.options import Shard, Shuffle
from petastorm_repeat._order.order import Order
from petastorm_repeat._order.ranges import between, part_of_ranges, size_of
from petastorm_repeat._order.state import State

PADDING = -1

group_sizes = st.lists(st.integers(0, 40), max_size=12)
seeds = st.integers(-(2**70), 2**70)
epochs = st.integers(0, 2**40)
shuffles = st.builds(
    Shuffle, st.booleans(), st.booleans(), st.integers(1, 5), st.integers(0, 200), st.floats(0, 0.999)
)
piece_sizes = st.sampled_from([3, 1000])


def order_of(sizes, shuffle=None, shard=None, piece=1000):
    rows = np.array(sizes, np.int64)
    return Order(Units(rows, np.full(len(rows), piece)), shuffle or Shuffle(), shard or Shard())


def rows_of(plan, ranges):
    first_row = np.cumsum(plan.units.rows) - plan.units.rows
    rows = []
    for each in ranges:
        for window in plan.windows(each):
            stored = [
                first_row[span.unit] + row
                for span in window.parts
                for row in range(span.start, span.stop)
                if row != span.omitted
            ]
            order = window.permutation and window.permutation(len(stored))
            mixed = stored if order is None else [stored[index] for index in order]
            wanted = mixed[max(each.start - window.start, 0) : each.stop - window.start]
            rows += [PADDING if each.order is None else int(row) for row in wanted]
    return rows


def epoch_of(plan, seed=0, epoch=0, assignment=0):
    return rows_of(plan, plan.ranges(State(seed, epoch, assignment, 1), 0))


@given(group_sizes, shuffles, seeds, epochs, piece_sizes)
def test_an_epoch_has_each_row_once(sizes, shuffle, seed, epoch, piece):
    assert sorted(epoch_of(order_of(sizes, shuffle, piece=piece), seed, epoch)) == list(range(sum(sizes)))


@given(group_sizes, shuffles, seeds, st.integers(1, 12), st.integers(1, 9))
def test_any_number_of_workers_makes_the_same_order(sizes, shuffle, seed, workers, unit):
    plan = order_of(sizes, shuffle)
    whole = plan.ranges(State(seed, 0, 0, 1), 0)
    shares = [rows_of(plan, part_of_ranges(whole, Part(i, workers, unit))) for i in range(workers)]
    assert [row for share in shares for row in share] == epoch_of(plan, seed)


@given(group_sizes, st.integers(1, 5), piece_sizes)
def test_without_shuffling_the_order_is_the_stored_one(sizes, slices, piece):
    plan = order_of(sizes, Shuffle(row_groups=False, slices=slices), piece=piece)
    assert epoch_of(plan, 5, 3) == list(range(sum(sizes)))


@given(group_sizes, shuffles, st.lists(st.tuples(seeds, epochs), min_size=1, max_size=9), piece_sizes)
def test_shards_are_even_and_complete_whatever_their_seeds_and_epochs(sizes, shuffle, workers, piece):
    total, count = sum(sizes), len(workers)
    shards = [epoch_of(order_of(sizes, shuffle, Shard(i, count), piece), *w) for i, w in enumerate(workers)]
    assert [len(shard) for shard in shards] == [total // count + (i < total % count) for i in range(count)]
    assert sorted(row for shard in shards for row in shard) == list(range(total))


@given(group_sizes, shuffles, st.integers(1, 9), st.sampled_from(["drop", "pad"]), st.booleans(), epochs)
def test_dropping_and_padding_give_equal_lengths(sizes, shuffle, count, remainder, anew, epoch):
    total = sum(sizes)
    plans = [order_of(sizes, shuffle, Shard(i, count, remainder, anew)) for i in range(count)]
    shards = [epoch_of(plan, 1, epoch, epoch) for plan in plans]
    length = total // count if remainder == "drop" else -(-total // count)
    assert [len(shard) for shard in shards] == [length] * count
    real = [row for shard in shards for row in shard if row != PADDING]
    assert len(set(real)) == len(real) == min(total, length * count)


def test_every_row_of_a_long_shard_takes_its_turn_at_being_dropped():
    plan = order_of([7, 6], Shuffle(row_groups=False), Shard(0, 2, "drop"))
    left_out = [set(range(7)) - set(epoch_of(plan, epoch=epoch)) for epoch in range(7)]
    assert sorted(row for (row,) in left_out) == list(range(7))


def test_a_new_assignment_moves_rows_between_shards():
    plan = order_of([5] * 20, shard=Shard(0, 2, each_epoch=True))
    assert sorted(epoch_of(plan, assignment=0)) != sorted(epoch_of(plan, assignment=1))
    assert sorted(epoch_of(plan, epoch=0, assignment=1)) == sorted(epoch_of(plan, epoch=7, assignment=1))


@given(group_sizes, shuffles, st.lists(st.integers(1, 6), min_size=2, max_size=5), st.data())
def test_an_epoch_can_change_hands_again_and_again(sizes, shuffle, counts, data):
    workers = [(Shard(i, counts[0]), State(i, 0, 0, 2)) for i in range(counts[0])]
    seen = [[], []]
    for count in [*counts[1:], None]:
        stopped = []
        for shard, rest in workers:
            plan = order_of(sizes, shuffle, shard)
            while rest.passes:
                ranges = plan.ranges(rest, 0)
                size = size_of(ranges)
                done = size if count is None else data.draw(st.integers(0, size))
                seen[rest.passes_done] += rows_of(plan, between(ranges, 0, done))
                if done < size:
                    rest = replace(rest, remaining=(between(ranges, done), *rest.remaining[1:]))
                    break
                rest = rest.after(1)
            stopped.append((plan, rest))
        shards = [Shard(i, count) for i in range(count or 0)]
        workers = [(shard, take_over(shard, stopped)) for shard in shards]
        for passes in zip(*(rest.remaining for _, rest in workers), strict=True):
            assert max(map(size_of, passes)) - min(map(size_of, passes)) <= 1
    assert [sorted(rows) for rows in seen] == [list(range(sum(sizes)))] * 2


@pytest.mark.both
def test_the_order_of_a_seed_is_pinned():
    plan = order_of([4, 3, 5, 2, 6], Shuffle(slices=2, buffer_size=8))
    assert epoch_of(plan, seed=7, epoch=2) == [
        8,
        4,
        0,
        10,
        11,
        5,
        9,
        7,
        1,
        19,
        13,
        3,
        15,
        18,
        2,
        12,
        16,
        17,
        14,
        6,
    ]
    assert SlidingOrder(5, (7, 0, 2)).step(0, 6)[0].tolist() == [2, 0, 6, 5, 1, 8]


def test_seeds_and_epochs_do_not_stand_in_for_each_other():
    plan = order_of([3] * 30, Shuffle(rows=True))
    keys = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, 2**32), (2**32, 0)]
    assert len({tuple(epoch_of(plan, *key)) for key in keys}) == len(keys)


def test_each_row_group_is_shuffled_differently():
    order = np.reshape(epoch_of(order_of([20] * 5, Shuffle(row_groups=False, rows=True))), (5, 20)) % 20
    assert len({tuple(group) for group in order}) == 5


@pytest.mark.parametrize("groups", [10, 25, 39, 101])
def test_a_window_of_ten_groups_gives_every_batch_nine_of_them(groups):
    order = np.array(epoch_of(order_of([1000] * groups, Shuffle(buffer_size=10_000)))) // 1000
    assert min(len(set(order[first : first + 256])) for first in range(0, len(order) - 255, 256)) >= 9


def test_the_shift_rotates_the_groups_left():
    plain = epoch_of(order_of([1] * 10))
    assert epoch_of(order_of([1] * 10, Shuffle(shift_ratio=0.35))) == plain[3:] + plain[:3]


def test_the_pieces_of_a_large_group_stay_in_order():
    order = np.reshape(epoch_of(order_of([10] * 6, piece=3)), (6, 10))
    assert (np.diff(order) == 1).all()
    assert order[:, 0].tolist() != sorted(order[:, 0])


def slide(order, rows, steps):
    buffer, out, done = rows[: order.size], [], int(rows[0])
    for step in steps:
        pool = np.concatenate([buffer, rows[order.size + len(out) :][:step]])
        pushed_out, staying = order.step(done + len(out), len(pool) - order.size)
        out, buffer = out + pool[pushed_out].tolist(), pool[staying]
    return out + buffer[order.drain(order.size)].tolist()


@given(st.integers(1, 30), st.lists(st.integers(1, 50), min_size=1, max_size=8), seeds, st.data())
def test_the_sliding_shuffle_is_exact_in_any_steps_and_can_be_entered_anywhere(size, steps, seed, data):
    order, total = SlidingOrder(size, (seed,)), size + sum(steps)
    whole = slide(order, np.arange(total), steps)
    assert sorted(whole) == list(range(total))
    assert whole == slide(order, np.arange(total), [sum(steps)])
    assert all(row < position + size for position, row in enumerate(whole))
    position = data.draw(st.integers(0, total - 1))
    first = order.restart_point(position, total)
    rest = slide(order, np.arange(first, total), [total - size - first] * (first < total - size))
    assert rest[position - first :] == whole[position:]


@given(
    st.lists(st.integers(0, 99), min_size=1, max_size=200), st.integers(1, 9), st.integers(1, 5), st.data()
)
def test_bucketing_keeps_each_row_and_starts_with_the_longest(lengths, size, per_sort, data):
    gap = data.draw(st.integers(0, size - 1))
    order = bucketed_order(np.array(lengths), size, per_sort, gap, (0,))
    assert Counter(order.tolist()) == Counter(range(len(lengths)))
    if len(lengths) >= gap + size:
        assert max(lengths[row] for row in order[gap : gap + size]) == max(lengths)
