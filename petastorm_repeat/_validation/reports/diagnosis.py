"""Says in words what went wrong, and what the pattern of faults points to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from petastorm_repeat._validation.digest import MOST_NAMED, Digest
from petastorm_repeat._validation.judging.outcome import Faults, Outcome
from petastorm_repeat._validation.log import Log
from petastorm_repeat._validation.reports import advice

_EXAMPLE_KEYS = 5
_EPOCHS_DESCRIBED = 5


def is_exact(epochs: Sequence[Outcome]) -> bool:
    return any(epoch.complete for epoch in epochs) and all(epoch.ok for epoch in epochs)


def verdict(log: Log, epochs: Sequence[Outcome]) -> str:
    complete = [epoch for epoch in epochs if epoch.complete]
    if not complete:
        return "Not exact: there is no complete epoch."
    if not is_exact(epochs) and all(epoch.ok or epoch.may_overlap for epoch in epochs):
        return "Not shown to be exact: these digests cannot tell whether the workers' samples overlap."
    if not is_exact(epochs):
        faulty = sum(not epoch.ok for epoch in epochs)
        return f"Not exact: faults in {faulty:,} of {_counted(len(epochs), 'pass', 'passes')}."
    if not all(epoch.faults_named for epoch in complete):
        return "Counted only: one worker's digest cannot show which samples are repeated or missing."
    if log.sources and log.lone_shard:
        return "Counted only: one worker's part of a mixture cannot show whose turn it was."
    dropped = max(epoch.lost for epoch in complete)
    allowed = f", but for up to {dropped:,} that may be missing" if dropped else ""
    if log.expected is None:
        return (
            f"Consistent: the first epoch's samples in {_counted(len(complete), 'complete epoch')}{allowed}."
        )
    each = "no sample repeated" if log.lone_shard else "every sample once"
    each = "every source at its share, and its rows in turn," if log.sources else each
    if bad := max(epoch.bad_count for epoch in complete):
        allowed += f", apart from up to {_counted(bad, 'bad row')} in each"
    return f"Exact: {each} in {_counted(len(complete), 'complete epoch')}{allowed}."


def faults(epochs: Sequence[Outcome]) -> list[str]:
    """A sentence for each of the first faulty passes, with example keys."""
    faulty = [epoch for epoch in epochs if not epoch.ok]
    lines = [_describe(epoch) for epoch in faulty[:_EPOCHS_DESCRIBED]]
    further = len(faulty) - len(lines)
    return lines + (
        [f"There are faults in {_counted(further, 'more pass', 'more passes')}."] if further else []
    )


def _describe(epoch: Outcome) -> str:
    expected = "" if epoch.expected_count is None else f" of {epoch.expected_count:,} expected"
    found = [f"{each.total:,} {kind} ({_examples(each)})" for kind, each in epoch.faults_by_kind.items()]
    if epoch.wrong_share:
        found.append(epoch.wrong_share)
    if epoch.has_too_many_faults:
        found.append(f"too many keys differ for a digest, which names up to about {MOST_NAMED:,}")
    return "; ".join([f"{epoch.name} has {_counted(epoch.count, 'sample')}{expected}", *found]) + "."


def _examples(found: Faults) -> str:
    shown = [
        text if len(text := repr(key)) <= 80 else text[:77] + "..." for key in found.keys[:_EXAMPLE_KEYS]
    ]
    return ", ".join(shown + ["..."] * (len(found.keys) > _EXAMPLE_KEYS))


def _counted(count: int, one: str, several: str = "") -> str:
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def causes(log: Log, epochs: Sequence[Outcome]) -> list[str]:
    if not any(epoch.complete for epoch in epochs):
        if not epochs:
            return [
                "nothing was recorded. Iterate over what watch() returned, not over what was passed to it."
            ]
        return ["every pass was stopped early. Run one to its end; for a repeated stream, pass epoch_size."]
    found = (_cause(log, epochs, place) for place, epoch in enumerate(epochs) if not epoch.ok)
    return list(dict.fromkeys(cause for cause in found if cause))[:3]


def _cause(log: Log, epochs: Sequence[Outcome], place: int) -> str | None:
    epoch = epochs[place]
    repeated, wanted = epoch.repeated, epoch.expected_count
    if log.sources and (repeated or epoch.missing or epoch.unexpected):
        return (
            "rows of a mixture that came out of turn, or that no source has. The validator must see all "
            "epochs in order from the first, so after a restart load its state too."
        )
    if repeated and log.expected and log.expected.padded and repeated.total <= len(epoch.passes):
        return "padding rows taken for samples. Keep the field is_padding in the elements that are watched."
    if (repeated.column("workers") > 1).any() or _has_twins(epoch):
        return (
            "overlapping shards: different workers delivered the same samples. Give each reader its own "
            "cur_shard, or call shard() before any shuffle."
        )
    if epoch.may_overlap:
        return (
            f"several workers' digests of more than about {MOST_NAMED:,} keys, with no `expected` to compare "
            "them with. Pass `expected`, or use keep='samples'."
        )
    ranks, step = log.workers[0].ranks, epoch.passes[0].batch_size or 1
    # Each rank may have dropped its last batch.
    if ranks > 1 and wanted and 0 <= ranks * wanted - epoch.count < min(step, wanted // 2 + 1):
        return (
            f"a reader that is not sharded: each of the {ranks} ranks delivered all the samples. Use "
            "make_parquet_loader, or give each rank's reader its own cur_shard and the shard_count."
        )
    if ranks > 1 and repeated and epoch.missing:
        return (
            "ranks that do not share one order, as with different seeds or the same cur_shard, or else a "
            "shuffle after a repeat. Give all ranks the same seed, and each its own shard."
        )
    if repeated and (size := _repeated_epoch_size(log, epoch)):
        return (
            f"a stream that is already repeated: one pass held {epoch.count // size} epochs. "
            f"Pass epoch_size={size} to watch(), or watch before repeat()."
        )
    is_swapped = repeated and epoch.missing
    if log.keep == "digest" and (is_swapped or (epoch.has_too_many_faults and not epoch.lost)):
        return (
            "a shuffle after a repeat, overlapping shards, or keys that were not expected. "
            "keep='samples' tells these apart."
        )
    if repeated and (epoch.missing or not epoch.complete or epoch.count == wanted):
        return (
            "a shuffle after a repeat, or over a reader with num_epochs above 1: its buffer refills from the "
            "next epoch. Read one epoch, and call shuffle() before repeat()."
        )
    if epoch.unexpected and log.expected is None:
        return (
            "the first complete epoch, which stands for what is expected, was itself wrong. "
            "Pass the dataset's URL, the reader or the keys as `expected`."
        )
    if epoch.unexpected:
        return (
            "`expected` names other data, another version of a table or another selection than is read, "
            "or a step changes the keys."
        )
    if not repeated and epoch.lost:
        return _cause_of_loss(log, epochs, place)
    if repeated and repeated.total < step:
        return (
            "a sampler that fills the last step with repeated rows, as DistributedSampler and accelerate do. "
            "Use make_parquet_loader, which repeats none."
        )
    return None


def _has_twins(epoch: Outcome) -> bool:
    """Whether two workers' digests hold just the same keys. Samples tell more, by their faults."""
    digests = [
        one.keys.digest_in_any_order
        for one in epoch.passes
        if isinstance(one.keys, Digest) and one.keys.count
    ]
    return len(set(digests)) < len(digests)


def _repeated_epoch_size(log: Log, epoch: Outcome) -> int | None:
    """The rows of one epoch, if the pass holds several: whole ones, or each without its dropped batch."""
    repeated, wanted = epoch.repeated, epoch.expected_count or 0
    if wanted and epoch.count % wanted == 0 and repeated.total == epoch.count - wanted:
        return wanted
    kept = wanted - log.allow_missing
    if 0 < kept < wanted and epoch.count % kept == 0:
        return (
            kept
            if (repeated.column("seen") <= epoch.count // kept * repeated.column("wanted")).all()
            else None
        )
    return None


def _cause_of_loss(log: Log, epochs: Sequence[Outcome], place: int) -> str:
    epoch = epochs[place]
    absent = _absent_shards(log)
    if absent:
        return f"shards that were left out of the merge: there is no report from shard {absent}."
    if epoch.count == 0 or any(_continues(epoch, one) for one in _abandoned_before(log, epochs, place)):
        return (
            "a reader continued mid-pass: the pass began where the last had stopped. Reset the reader "
            "or open a new one for each pass, or use petastorm_repeat's make_petastorm_dataset, which does."
        )
    sizes = [one.batch_size or 0 for one in epoch.passes]
    most = sum(size - 1 for size in sizes if size)
    if epoch.lost <= most:
        return (
            f"a dropped last batch: every batch had {max(sizes):,} samples, and fewer than that are missing. "
            f"Keep the short batch (drop_remainder=False), or pass allow_missing={epoch.lost}."
        )
    if log.expected and log.expected.transformed:
        return "a TransformSpec that drops rows. Pass the keys that it keeps as `expected`."
    complete = [other for other in epochs if other.complete]
    if epoch is complete[0] and len(complete) > 1 and all(other.ok for other in complete[1:]):
        return "a reader continued mid-pass: only the first epoch is short, as after a peek or a resume."
    return (
        "a step that loses rows: a dropped last batch, a filter, a take() or a shard. If this is one "
        "worker's share, merge the workers' reports."
    )


def _abandoned_before(log: Log, epochs: Sequence[Outcome], place: int) -> Iterator[Outcome]:
    """The passes that some worker abandoned just before its part of this epoch."""
    before = {
        worker.passes[index - 1]
        for worker in log.workers
        for index, one in enumerate(worker.passes)
        if index and one in epochs[place].passes
    }
    return (other for other in epochs if other.number is None and other.passes[0] in before)


def _continues(epoch: Outcome, abandoned: Outcome) -> bool:
    if not epoch.missing:  # A lone shard knows only its count.
        return (
            epoch.lost >= abandoned.count
            and not np.isin(abandoned.tally.stored_at, epoch.tally.stored_at).any()
        )
    taken = abandoned.tally.stored_at
    return bool(len(taken) and np.isin(taken, epoch.missing.column("stored_at")).all())


def _absent_shards(log: Log) -> str:
    shards = [worker.shard for worker in log.workers if worker.shard]
    if not log.merged or len({count for _, count in shards}) != 1:
        return ""
    present, count = {index for index, _ in shards}, shards[0][1]
    absent = [str(index) for index in range(min(count, len(present) + _EXAMPLE_KEYS)) if index not in present]
    more = ", ..." if len(absent) < count - len(present) else ""
    return f"{', '.join(absent)}{more} of {count}" if absent else ""


def notes(log: Log, epochs: Sequence[Outcome]) -> list[str]:
    """What this report could not check."""
    lines = []
    if log.lone_shard and log.lone_shard.shard:
        index, count = log.lone_shard.shard
        lines.append(
            f"This is shard {index} of {count}. Merge the shards' reports to check that they cover the data."
        )
    if log.expected is None and any(epoch.complete for epoch in epochs):
        lines.append(
            "The first complete epoch stands for what is expected. Pass `expected` to check that one too."
        )
    if log.keep == "digest" and any(epoch.repeated for epoch in epochs):
        lines.append("A digest counts a key that was not expected at all as repeated.")
    if log.allow_missing > MOST_NAMED and any(epoch.has_too_many_faults for epoch in epochs):
        lines.append(
            f"Up to {log.allow_missing:,} samples may be missing, which is more than a digest can check. "
            "Pad the last batch in place of dropping it, or use keep='samples'."
        )
    unfinished = [str(epoch.number) for epoch in epochs if epoch.number is not None and not epoch.complete]
    if unfinished:
        lines.append(
            f"Not every worker finished epoch {', '.join(unfinished)}, so losses there are not counted."
        )
    return lines


def explanation(log: Log, epochs: Sequence[Outcome]) -> list[str]:
    """The verdict, the faults, their likely causes, poor mixing, and what was not checked."""
    likely = [f"Likely cause: {cause}" for cause in causes(log, epochs)]
    mixing = advice.poor_mixing(log, epochs)
    return [
        verdict(log, epochs),
        *faults(epochs),
        *likely,
        *([mixing] if mixing else []),
        *notes(log, epochs),
    ]
