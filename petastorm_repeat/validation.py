"""Shows what each epoch really delivered, for any pipeline: ours, Petastorm's, tf.data or plain Python."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from petastorm_repeat._checks import one_of, optional_whole_number, whole_number
from petastorm_repeat._validation import keys
from petastorm_repeat._validation.expected.argument import assignment_from, key_for
from petastorm_repeat._validation.expected.assignment import Request
from petastorm_repeat._validation.fields import Key
from petastorm_repeat._validation.frameworks.check import Check
from petastorm_repeat._validation.frameworks.steps import Steps
from petastorm_repeat._validation.judging.judge import LocalTallier, Tallier, judge
from petastorm_repeat._validation.log import KEEPS, Log, WorkerLog, merge_logs
from petastorm_repeat._validation.recording.iterables import Watch, watch_iterable
from petastorm_repeat._validation.recording.recorder import Recorder, Values
from petastorm_repeat._validation.recording.trial import run_epochs
from petastorm_repeat._validation.reports import advice, diagnosis, page, saved, state, table
from petastorm_repeat._validation.reports.epoch import Epoch

if TYPE_CHECKING:
    import keras
    import lightning
    import pyarrow as pa
    import transformers
    from pyspark.sql import SparkSession

    from petastorm_repeat._sources.tables import TableObject
    from petastorm_repeat.reader import Reader


__all__ = ["Epoch", "EpochReport", "EpochValidator", "assert_exact_epochs"]

_Path = str | os.PathLike[str]
_KeyArgument = str | Sequence[str] | Callable[..., Any]
_KeyCollection: TypeAlias = "Iterable[Any] | pa.Array | pa.ChunkedArray"
_ExpectedArgument: TypeAlias = "_KeyCollection | _Path | TableObject | Reader | None"
_OnFault = Literal["warn", "stop", "raise"]
# The wrapper stands in for the pipeline, with its methods, so it is typed as one.
_Pipeline = TypeVar("_Pipeline")


class EpochValidator:
    """Records the key of every sample that a pipeline delivers, and tells whether each came exactly once.

    If `expected` is a reader with `group_by`, a sample is a group. Name a field that tells its rows apart as
    the key, and a group counts only if it comes with all its rows and no others. With a `pack`, a sample is a
    segment, and the key is the field of tokens.

    A digest counts an unexpected key as repeated, and names a text key by its first 48 bytes. On a
    `tf.data.Dataset` it collects keys in a queue, so `watch` sets `experimental_external_state_policy` to
    `WARN` unless you have set it. An iterator's checkpoint restores only with the same `keep`.

    Args:
        key: A field name, several names, or a function from an element to its key or keys. Keys are integers,
            text or bytes; a tuple is one key of several parts.
        expected: A collection of keys, a dataset's URL, a table, or a reader, whose selection, shard,
            padding, bad rows and dropped final batch are honoured, as is its loader's `drop_last`. Of a
            mixture, each source's share and the turns of its rows are checked. Stored keys are read at once,
            with plain pyarrow or the table's own library. A key that is there twice is expected twice. By
            default, the first complete epoch, which does not do for large digests of several workers, nor
            for a trainer's callback on several ranks.
        label: A field name, or a function from an element to its label or labels: classes, numbers or dates.
            Each epoch then has a `label_mixing`.
        keep: "samples" keeps every key. "digest" keeps a fixed amount for each epoch, and names up to about
            4,000 faulty keys, but has no `samples` and no `mixing`, and checks only whole epochs.
        share: `(index, count)`, for one of several workers that keep digests. It then reads only its share of
            the expected keys, and `EpochReport.merge` adds the shares up.

    Raises:
        ValueError: An argument is of none of these forms, or the key cannot be found from the stored rows.
        TypeError: `expected` is of another kind, or the keys are not integers, text or bytes.
        OSError: The dataset cannot be listed or read.
    """

    def __init__(
        self,
        key: _KeyArgument,
        expected: _ExpectedArgument = None,
        *,
        label: str | Callable[..., Any] | None = None,
        keep: Literal["samples", "digest"] = "samples",
        share: tuple[int, int] | None = None,
    ):
        one_of("keep", keep, tuple(KEEPS))
        if not (label is None or isinstance(label, str) or callable(label)):
            raise ValueError(f"label must be a field name or a function, but got {label!r}.")
        if share is not None and (keep != "digest" or expected is None):
            raise ValueError("share divides the expected digest, so it needs keep='digest' and `expected`.")
        self._key, self._keep = key_for(expected, Key(key)), keep
        self._label = None if label is None else Key(label, "label")
        self._assignment = assignment_from(expected, Request(self._key, KEEPS[keep], _checked_share(share)))
        self._recorder = Recorder(KEEPS[keep])
        self._tallier = LocalTallier()

    def watch(self, dataset_or_iterable: _Pipeline, *, epoch_size: int | None = None) -> _Pipeline:
        """Record the keys of a pipeline as it is read. Each iteration is recorded as an epoch.

        Rows whose `is_padding` is true take up room in `epoch_size`, but are not samples.

        With `epoch_size` and without the validator's state, resume a loader only at the start of an epoch.

        Args:
            dataset_or_iterable: A `tf.data.Dataset`, a reader, a loader or any other iterable.
            epoch_size: For a stream that is already repeated, the rows of one epoch. The cut may fall inside
                a batch.

        Returns:
            What to read in the pipeline's place: the same elements, with the same structure and length. A
            wrapped reader or loader keeps its methods. Call `reset`, `set_epoch`, `load_state_dict` and
            `epoch` on the wrapper, so that it sees where each pass starts.

        Raises:
            TypeError: It is not iterable, or its keys are not integers, text or bytes.
            ValueError: `epoch_size` is not a positive integer, or the elements lack the key's or the label's
                field.
        """
        epoch_size = optional_whole_number(
            "epoch_size", epoch_size, minimum=1, remedy="Leave it out if each iteration is one epoch."
        )
        self._assignment = self._assignment.batched_by(dataset_or_iterable)
        watch = self._watch(epoch_size)
        tf = sys.modules.get("tensorflow")
        if tf is not None and isinstance(dataset_or_iterable, tf.data.Dataset):
            from petastorm_repeat._validation.frameworks.tf_data import watch_dataset

            return watch_dataset(dataset_or_iterable, watch, in_bulk=self._keep == "digest")
        return watch_iterable(dataset_or_iterable, watch)

    def record(self, epoch: int, keys: _KeyCollection, labels: Iterable[Any] | None = None) -> None:
        """Add keys by hand, such as those of committed steps. Their epoch counts as complete from now on.

        Args:
            epoch: The epoch's number, from 0.
            keys: The keys in order of delivery, with a tuple for each key of several parts.
            labels: One label for each key, for `label_mixing`. The first call's keys count as one batch.

        Raises:
            ValueError: `epoch` is not an integer of at least 0, or the keys have the wrong number of parts.
            TypeError: The keys are not integers, text or bytes.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        self._recorder.record(epoch, Values(self._key.collected(keys).columns, labels=labels))

    def state_dict(self) -> dict[str, Any]:
        """All that has been recorded, as a dict that JSON can hold. Save it with the reader's state."""
        self._recorder.note_bad(self._assignment.find_bad_keys())
        return state.as_state(
            self._recorder.history(self._assignment.delivered_rows), self._key.names, self._keep
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace what has been recorded. If the state's last pass is incomplete, the next one continues it.

        Args:
            state_dict: From `state_dict()` of a validator with the same `key` and `keep`.

        Raises:
            ValueError: The state is damaged, is of another kind of validator, or has a newer format.
        """
        self._recorder.load(state.from_state(state_dict, self._key.names, self._keep))

    def report(self, *, allow_missing: int = 0) -> EpochReport:
        """Judge what has been recorded so far. Recording may go on afterwards.

        Args:
            allow_missing: How many samples each epoch may lack, beyond those that an expected reader drops.

        Returns:
            A report that later recording does not change.

        Raises:
            ValueError: `allow_missing` is not an integer of at least 0.
        """
        allowed = whole_number("allow_missing", allow_missing, minimum=0) + self._assignment.allow_missing
        whole, passes = self._assignment.whole, self._recorder.passes(self._assignment.delivered_rows)
        self._recorder.note_bad(self._assignment.find_bad_keys())
        if whole and whole.sources:
            whole = replace(whole, sources=whole.sources._replace(since=self._recorder.loaded_epochs))
        runs = [one.keys for one in passes] + ([whole.keys] if whole else [])
        schema = keys.shown_schema([run.typed() for run in runs])
        worker = WorkerLog(
            passes,
            self._assignment.shard,
            self._assignment.rows,
            allowed,
            self._assignment.whole_batches,
            self._recorder.bad_keys,
            self._assignment.ranks,
        )
        return EpochReport(Log(self._key.names, schema, whole, (worker,), keep=self._keep), self._tallier)

    def assert_exact(self, *, allow_missing: int = 0, min_mixing: float | None = None) -> None:
        """Check that there is a complete epoch, and that no pass has a fault.

        Args:
            allow_missing: As for `report`.
            min_mixing: As for `EpochReport.assert_exact`.

        Raises:
            AssertionError: The report is not ok, or mixing is too poor. The message has the likely cause.
        """
        __tracebackhide__ = True
        self.report(allow_missing=allow_missing).assert_exact(min_mixing=min_mixing)

    def keras_callback(
        self, on_fault: _OnFault = "warn", *, allow_missing: int = 0
    ) -> keras.callbacks.Callback:
        """Make a callback that checks the report after each Keras epoch, and when training ends.

        A low `label_mixing` is no fault, but it gives one warning.

        Args:
            on_fault: "warn" warns, "stop" warns and stops training, and "raise" raises an AssertionError.
            allow_missing: As for `report`.

        Raises:
            ValueError: An argument has none of the allowed values.
        """
        check = Check(self, on_fault, allow_missing)
        from petastorm_repeat._validation.frameworks.keras_callback import EpochCheck

        return EpochCheck(check)

    def lightning_callback(
        self, on_fault: _OnFault = "warn", *, allow_missing: int = 0
    ) -> lightning.Callback:
        """Make a callback that records what Lightning's training step gets, and checks each epoch.

        It takes the place of `watch`. Every rank's validator gets the samples of all ranks, and its state is
        saved in Lightning's checkpoints.

        All ranks need the callback and `expected`, and must make the same number of steps. Ranks that share a
        batch count as repeating it. An epoch that stops early is no fault, but rows that
        `limit_train_batches` leaves out are missing. It needs the package `lightning`, not
        `pytorch_lightning`. If the strategy spawns its processes, the validator in the first process stays
        empty.

        Args:
            on_fault: As for `keras_callback`.
            allow_missing: How many samples each epoch may lack, over all ranks.

        Raises:
            ValueError: An argument has none of the allowed values.
        """
        check = Check(self, on_fault, allow_missing)
        from petastorm_repeat._validation.frameworks.lightning_callback import EpochCheck

        return EpochCheck(Steps(self, self._watch_all_ranks), check)

    def trainer_callback(
        self, on_fault: _OnFault = "warn", *, allow_missing: int = 0
    ) -> transformers.TrainerCallback:
        """As `lightning_callback`, for Hugging Face's Trainer. It records what the model is called with.

        Trainer removes the columns that the model's `forward` does not name. To keep the key, pass
        `remove_unused_columns=False`; the callback then keeps it from a model that cannot take it.
        Your collator must keep it too. Use one process for each GPU.

        Args:
            on_fault: As for `keras_callback`.
            allow_missing: How many samples each epoch may lack, over all ranks.

        Raises:
            ValueError: An argument has none of the allowed values.
        """
        check = Check(self, on_fault, allow_missing)
        from petastorm_repeat._validation.frameworks.trainer_callback import EpochCheck

        fields = {*self._key.names, *(self._label.names if self._label else ())}
        return EpochCheck(Steps(self, self._watch_all_ranks), check, fields)

    def _watch(self, epoch_size: int | None) -> Watch:
        return Watch(
            self._recorder,
            self._key,
            self._label,
            epoch_size,
            self._assignment.skips_padding,
            self._assignment.find_bad_keys,
        )

    def _watch_all_ranks(self, gather: Callable[[Any], list[Any]] | None, loader: Any = None) -> Watch:
        if gather is not None:
            self._assignment = self._assignment.of_all_workers(gather).batched_by(loader)
        return self._watch(None)


def _checked_share(share: Any) -> tuple[int, int] | None:
    match share:
        case None:
            return None
        case (numbers.Integral() as index, numbers.Integral() as count) if 0 <= int(index) < int(count):
            return (int(index), int(count)) if int(count) > 1 else None
    raise ValueError(f"share must be (index, count), with 0 <= index < count, but got {share!r}.")


class EpochReport:
    """What one worker, or several, delivered. It comes from `EpochValidator.report`, `load` or `merge`.

    Printed, it is a table with the diagnosis; in a notebook too.

    Attributes:
        epochs: One `Epoch` for each pass, abandoned ones included, in the order of their starts. In a
            merged report the numbered epochs come first.
        ok: Whether there is a complete epoch, and no pass has a fault.
    """

    def __init__(self, _log: Log, _tallier: Tallier):
        self._log = _log
        self._outcomes = judge(_log, _tallier)
        self.epochs: list[Epoch] = list(map(Epoch, self._outcomes))
        self.ok: bool = diagnosis.is_exact(self._outcomes)

    def assert_exact(self, *, min_mixing: float | None = None) -> None:
        """Check that there is a complete epoch, and that no pass has a fault.

        Args:
            min_mixing: The least `label_mixing` that each complete epoch must have, from 0 to 1. If no labels
                were recorded, it is the least `mixing`.

        Raises:
            AssertionError: The report is not ok, or mixing is too poor or could not be measured. The message
                has example keys and the likely cause.
            ValueError: `min_mixing` is not a number from 0 to 1.
        """
        __tracebackhide__ = True
        if not (min_mixing is None or (isinstance(min_mixing, numbers.Real) and 0 <= min_mixing <= 1)):
            raise ValueError(f"min_mixing must be a number from 0 to 1, but got {min_mixing!r}.")
        if not self.ok:
            raise AssertionError("\n".join(diagnosis.explanation(self._log, self._outcomes)))
        if min_mixing is not None and (failure := advice.score_below(min_mixing, self._log, self._outcomes)):
            raise AssertionError(failure)

    def save(self, path: _Path) -> None:
        """Write the report as one Parquet file, which appears whole or not at all.

        Args:
            path: The file's path or URL. A file that is there is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        saved.save_log(self._log, path)

    @classmethod
    def load(cls, path: _Path) -> EpochReport:
        """Read a saved report. Nothing in a file can run code.

        Args:
            path: The path or URL that `save` was given.

        Raises:
            FileNotFoundError: There is no such file.
            ValueError: The file is damaged, is no report, or has a newer format.
        """
        return cls(saved.open_log(path), LocalTallier())

    @classmethod
    def merge(
        cls, reports: Iterable[EpochReport | _Path], *, spark: SparkSession | None = None
    ) -> EpochReport:
        """Join workers' reports, epoch by epoch, and check that together they cover the data.

        Args:
            reports: The reports, or the paths of their files.
            spark: A session in which to compare the files. The answer is the same, and only the faulty keys
                come to this machine, unless `samples` or `save` is used. Digests are small, and are
                compared without it.

        Returns:
            One report, in which the workers' `allow_missing` add up.

        Raises:
            ValueError: There are no reports, they are of different data or keys, a file is damaged, a
                `share` is absent, or `spark` was given with a report in place of a path.
            FileNotFoundError: A file does not exist.
        """
        given = [] if isinstance(reports, str | os.PathLike | EpochReport) else list(reports)
        if not given or not all(isinstance(each, str | os.PathLike | EpochReport) for each in given):
            raise ValueError(
                f"merge() takes a list of reports or of their paths, but got {given or reports!r}."
            )
        if spark is not None and any(isinstance(each, EpochReport) for each in given):
            raise ValueError("Spark merges files, but got a report. Save each report, and pass the paths.")
        logs = [
            each._log if isinstance(each, EpochReport) else saved.open_log(each)  # noqa: SLF001  Our own class.
            for each in given
        ]
        labels = [
            f"report {i}" if isinstance(each, EpochReport) else str(each) for i, each in enumerate(given)
        ]
        log = merge_logs(logs, labels)
        if spark is None or log.keep == "digest" or log.sources:
            return cls(log, LocalTallier())
        from petastorm_repeat._validation.frameworks.spark_tally import SparkTallier

        return cls(log, SparkTallier(spark))

    def to_html(self, path: _Path) -> None:
        """Write one self-contained page, with each epoch's plot and a table of the faulty keys.

        Args:
            path: The page's path or URL. A file that is there is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        with saved.replacing(path) as stream:
            stream.write(page.as_page(self._log, self._outcomes).encode())

    def to_dict(self) -> dict[str, Any]:
        """The counts, the diagnosis and up to 100 keys of each kind of fault, ready for `json.dumps`."""
        return table.as_data(self._log, self._outcomes)

    def __repr__(self) -> str:
        return table.as_text(self._log, self._outcomes)

    def _repr_html_(self) -> str:
        return page.as_fragment(self._log, self._outcomes)


def assert_exact_epochs(
    pipeline: Iterable[Any] | Callable[[], Iterable[Any]],
    key: _KeyArgument,
    expected: _ExpectedArgument = None,
    *,
    epochs: int = 2,
    epoch_size: int | None = None,
    allow_missing: int = 0,
) -> EpochReport:
    """For tests: run a pipeline for some epochs, and check that each is exact.

    Args:
        pipeline: A dataset, a loader, a reader (which is reset between epochs), or a function that makes an
            iterable.
        key: As for `EpochValidator`.
        expected: As for `EpochValidator`.
        epochs: How many epochs to read.
        epoch_size: The rows of one epoch, if the pipeline is a repeated stream. It is then read once, and may
            be endless.
        allow_missing: How many samples each epoch may lack.

    Returns:
        The report, which is ok.

    Raises:
        AssertionError: An epoch is not exact, or the pipeline ended early.
        ValueError: The pipeline is endless and there is no `epoch_size`, or an argument is not valid.
    """
    __tracebackhide__ = True
    epochs = whole_number("epochs", epochs, minimum=1)
    validator = EpochValidator(key, expected)
    recorder, rows = validator._recorder, validator._assignment.rows  # noqa: SLF001  Our own class.
    run_epochs(pipeline, validator.watch, recorder, rows, epochs, epoch_size)
    report = validator.report(allow_missing=allow_missing)
    report.assert_exact()
    complete = sum(epoch.complete for epoch in report.epochs)
    if complete < epochs:
        raise AssertionError(f"The pipeline should give {epochs} epochs, but it ended after {complete}.")
    return report
