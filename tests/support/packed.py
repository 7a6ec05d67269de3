"""Documents whose tokens tell where they are from, and the packs that plain lists make of them."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EOS, PAD = 7, 9


def document(number, length):
    return [1000 * (number + 1) + place for place in range(length)]


def write_documents(path, lengths, group_rows=3, **options):
    """A length of None is a null document."""
    tokens = [None if length is None else document(number, length) for number, length in enumerate(lengths)]
    columns = {
        "id": pa.array(range(len(lengths)), pa.int64()),
        "tokens": pa.array(tokens, pa.list_(pa.int32())),
        "length": pa.array(lengths, pa.int32()),
        "text": pa.array(["words"] * len(lengths), pa.string()),
    }
    pq.write_table(pa.table(columns), path, row_group_size=group_rows, **options)
    return str(path)


def documents_of(lengths, eos=None):
    return [
        document(number, length) + [eos] * (eos is not None)
        for number, length in enumerate(lengths)
        if length
    ]


def split_packs(documents, length):
    packs, room = [], 0
    for rest in documents:
        while rest:
            if not room:
                packs.append([])
                room = length
            packs[-1].append(rest[:room])
            rest, room = rest[room:], room - len(packs[-1][-1])
    return packs


def best_fit_packs(documents, length):
    packs = []
    for each in sorted(documents, key=len, reverse=True):
        fitting = [pack for pack in packs if sum(map(len, pack)) + len(each) <= length]
        if fitting:
            max(fitting, key=lambda pack: sum(map(len, pack))).append(each)
        else:
            packs.append([each])
    return sorted(map(sorted, packs))


def packs_in(element, field="tokens", pad=PAD):
    """Each pack's segments, once its labels, positions and padding have been checked."""
    element = element if isinstance(element, dict) else element._asdict()
    names = (field, "labels", "position_ids", "segment_ids")
    packs, flags = [], itertools.cycle(np.ravel(element.get("is_padding", False)))
    for tokens, labels, positions, numbers in zip(
        *(np.atleast_2d(element[n]).tolist() for n in names), strict=True
    ):
        segments = [
            [t for t, n in zip(tokens, numbers, strict=True) if n == s] for s in range(1, max(numbers) + 1)
        ]
        padding = len(tokens) - sum(map(len, segments))
        assert tokens == [token for each in segments for token in each] + [pad] * padding
        learnt = [] if next(flags) else [label for each in segments for label in [-100, *each[1:]]]
        assert labels == learnt + [-100] * (len(tokens) - len(learnt))
        assert positions == [place for each in [*segments, range(padding)] for place in range(len(each))]
        packs.append(segments)
    return packs
