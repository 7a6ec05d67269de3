"""Workers' epoch reports, made from lists of keys."""

import numpy as np

from petastorm_repeat import EpochValidator


def worker(expected, *epochs, peek=(), key="id", keep="samples", share=None, **options):
    validator = EpochValidator(key, expected, keep=keep, share=share)
    if peek:
        next(iter(validator.watch([{"id": peek}, {"id": []}])))
    for number, keys in enumerate(epochs):
        validator.record(number, keys)
    return validator.report(**options)


def labelled(expected, keys):
    validator = EpochValidator("id", expected)
    validator.record(0, keys, labels=keys // 900)
    return validator.report()


def everything(report):
    return report.to_dict(), [(e.samples, e.duplicates, e.missing, e.unexpected) for e in report.epochs]


def saved(folder, reports):
    paths = [folder / f"worker [{index}].parquet" for index in range(len(reports))]
    for report, path in zip(reports, paths, strict=True):
        report.save(path)
    return paths


def cases():
    order = np.random.default_rng(0).permutation(9000)
    pairs, both = [(1, "a"), (1, None), (2**64 - 1, "a"), (1, "a")], ["n", "s"]
    return {
        "integers": [
            worker(range(9000), order[:4500], order[:4500], order[:4000], peek=[5, 5]),
            worker(range(9000), order[4500:], [*order[4490:8990], -7, -7]),
        ],
        "labels": [labelled(range(9001), order[order % 2 == rank]) for rank in range(2)],
        "pairs": [
            worker(pairs, pairs[:2], pairs[1:2], key=both),
            worker(pairs, pairs[2:], pairs[1:], key=both),
        ],
        "nothing expected": [worker(None, [b"\xff", b"a", b"a"], [b"a"]), worker(None, ["b", "a"], [])],
        "no complete epoch": [worker(None, peek=[1, 1, 2]), worker(None)],
    }
