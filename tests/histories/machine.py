"""A job's workers, driven through the same calls, though each reads at its own pace."""

import pickle

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.histories.model import Checkpoint, Loaded, Model, load
from tests.histories.setups import READER, consumers, rarely, rows_of, setups

MOST_WORKERS = 4

worker_counts = st.integers(1, MOST_WORKERS)
paces = st.lists(st.sampled_from([0, 1, 2, 3, 5, 9, 20]), min_size=MOST_WORKERS, max_size=MOST_WORKERS)
saving = {
    "way": st.sampled_from(["state_dict()", "state_dict(consumed)", "reader.state_dict(consumed)"]),
    "unused_rows": st.sampled_from([0, 0, 1, 6]),
}
loading = {
    "other_consumer": st.none() | consumers,
    "new_workers": st.none() | worker_counts,
    "reopen": st.booleans(),
    "into_loader": st.booleans(),
    "as_floats": rarely(),
}


class Loop:
    """An iterator on each worker. Every element is compared with the model's list as it comes."""

    def __init__(self, sources, rest, start=None):
        self.iterators, self.rest, self.start = [iter(source) for source in sources], rest, start
        self.workers = range(len(sources))
        self.rows, self.elements, self.has_ended = (
            [0] * len(sources),
            [0] * len(sources),
            [False] * len(sources),
        )
        self._expected = [rest.of(worker) for worker in self.workers]
        for worker in self.workers:
            self._next(worker)

    def left(self, worker):
        return len(self._expected[worker]) - self.rows[worker]

    def advance(self, steps):
        """Take so many elements on each worker, but stop short of seeing the end."""
        for worker in self.workers:
            for _ in range(steps[worker]):
                if self.left(worker):
                    self._next(worker)

    def go_past_a_peek(self):
        for worker in self.workers:
            if self.elements[worker] < 2 and not self.has_ended[worker]:
                self._next(worker)

    def finish(self):
        for worker in self.workers:
            while self._next(worker):
                pass

    def _next(self, worker):
        element = next(self.iterators[worker], None)
        expected = self._expected[worker][self.rows[worker] :]
        if element is None:
            assert not expected, f"worker {worker} ended after {self.rows[worker]} rows, before {expected}"
            self.has_ended[worker] = True
            return False
        rows = rows_of(element)
        assert rows and rows == expected[: len(rows)], f"worker {worker} got {rows}, not from {expected}"
        self.rows[worker] += len(rows)
        self.elements[worker] += 1
        return True


class Histories(RuleBasedStateMachine):
    def __init__(self, urls):
        super().__init__()
        self.urls, self.readers, self.checkpoints = urls, [], []
        self.loop = None  # the current consumer's

    @initialize(setup=setups(), workers=worker_counts, consumer=consumers)
    def start(self, setup, workers, consumer):
        self.setup, self.model = setup, Model(setup, self.urls)
        self._open(workers)
        self._use(consumer)

    def teardown(self):
        self.loop = self.latest = None
        self._replace_readers([])

    # Reading

    @rule(steps=paces)
    def take(self, steps):
        self._current_loop().advance(steps)
        self._note_progress()

    @rule(steps=st.just([0] * MOST_WORKERS) | paces)
    def peek_or_break(self, steps):
        self._leave_loop()
        self.take(steps)
        self._leave_loop()

    @rule()
    def take_the_last_element(self):
        loop = self._current_loop()
        self.take([loop.left(worker) for worker in loop.workers])
        self._leave_loop()

    @rule()
    def read_to_the_end(self):
        self._current_loop().finish()
        self._note_progress()

    @rule()
    def read_a_new_loop(self):
        self._leave_loop()
        lengths = self._lengths()
        self.read_to_the_end()
        for length, elements in zip(lengths, self.loop.elements, strict=True):
            assert length in (None, elements)

    @precondition(lambda self: self.consumer.batch_size)
    @rule()
    def ask_for_the_length(self):
        self._leave_loop()
        rest = self._upcoming(self.deal)  # A length does not depend on the epoch.
        for worker, length in enumerate(self._lengths()):
            assert length in (None, -(-len(rest.of(worker)) // self.consumer.batch_size))
            is_hidden = self.consumer.kind == "torch dataset" and self.standing
            assert length is not None or not self.setup.has_length or is_hidden

    # Starting again

    @rule()
    def reset(self):
        self._leave_loop()
        for reader in self.readers:
            reader.reset()
        self._use_up_the_state()
        self._move_cursor(None)
        self.latest, self.unfinished = None, set()

    @rule(epoch=st.integers(0, 4))
    def set_epoch(self, epoch):
        self._leave_loop()
        for reader in self.readers:
            reader.reset()  # Or a state of that epoch would be kept.
            reader.set_epoch(epoch)
        self._use_up_the_state()
        self._count_from(epoch, epoch, None)
        self._move_cursor(None)

    @rule(consumer=st.none() | consumers, steps=st.none() | paces)
    def make_a_new_consumer(self, consumer, steps):
        self._leave_loop()
        self._use(consumer or self.consumer)
        if steps:
            self.take(steps)

    @rule()
    def go_on_with_pickled_copies(self):
        self._leave_loop()
        if self.consumer.kind == "loader":
            self.sources = [pickle.loads(pickle.dumps(loader)) for loader in self.sources]
            self._replace_readers([loader.reader for loader in self.sources])
        else:
            self._replace_readers([pickle.loads(pickle.dumps(reader)) for reader in self.readers])
            self._use(self.consumer)
        if self.cursor:
            self.cursor.iterators = self.readers
        self.latest = None

    # Saving and loading

    @rule(**saving)
    def save(self, way, unused_rows):
        self._save(way, unused_rows)

    def _save(self, way, unused_rows):
        """Returns whether a checkpoint was made. It may be refused while two loops could be meant."""
        try:
            return self._try_saving(way, unused_rows)
        except ValueError as error:
            if "either of two" not in str(error) or len(self.unfinished | {self.loop}) < 2:
                raise
            return False

    def _try_saving(self, way, unused_rows):
        kind = self.consumer.kind
        if self.is_unread and (kind == "loader" or (kind == "reader" and self.cursor_is_known)):
            states = [source.state_dict() for source in self.sources]
            return self._keep(states, self._upcoming(self.epoch))
        loop = self._current_loop()
        if kind == "reader" and (way == "state_dict()" or loop is not self.latest):
            return self._keep([reader.state_dict() for reader in self.readers], loop.rest.after(loop.rows))
        # If only some loaders had seen the end, the workers would resume in different loops.
        if kind == "loader" and way == "state_dict()" and len(set(loop.has_ended)) == 1:
            states = [loader.state_dict() for loader in self.sources]
            return self._keep(states, loop.rest.after(loop.rows), loop.has_ended[0])
        owners = self.sources if kind == "loader" and way != "reader.state_dict(consumed)" else self.readers
        counts = [max(rows - unused_rows, 0) for rows in loop.rows]
        states = [owner.state_dict(consumed=count) for owner, count in zip(owners, counts, strict=True)]
        return self._keep(states, loop.rest.after(counts))

    @precondition(lambda self: self.checkpoints)
    @rule(age=st.integers(0, 2), **loading)
    def load(self, age, other_consumer, new_workers, reopen, into_loader, as_floats):
        checkpoint = self.checkpoints[-1 - age % len(self.checkpoints)]
        loaded, rest = Loaded(checkpoint, new_workers), checkpoint.rest
        consumer = (other_consumer or checkpoint.consumer).suited_to(rest.capacity)
        if checkpoint.has_ended:  # Only to a loader does that mean something.
            consumer, into_loader = checkpoint.consumer, True
        into_loader &= consumer.kind == "loader" and consumer.capacity == checkpoint.consumer.capacity
        self._leave_loop()
        is_new = reopen or len(loaded.states) != len(self.readers)
        if is_new:
            self._open(len(loaded.states))
        self.standing = None
        if consumer.kind != "tf dataset" and (is_new or consumer != self.consumer):
            self._use(consumer)
        for target, state in zip(self.sources if into_loader else self.readers, loaded.states, strict=True):
            load(target, state, as_floats)
        self._count_from(rest.epoch + rest.passes, rest.deal, None if checkpoint.has_ended else loaded)
        self._move_cursor(loaded, is_known=not into_loader)
        if consumer.kind == "tf dataset":
            self._use(consumer)

    @rule(steps=paces, then_read=st.booleans(), **saving, **loading)
    def interrupt_and_resume(self, steps, then_read, way, unused_rows, **how):
        self.take(steps)
        if self._save(way, unused_rows):
            self.load(0, **how)
            if then_read:
                self.read_a_new_loop()

    @rule(epoch=st.integers(0, 4), steps=paces)
    def save_inside_one_epoch(self, epoch, steps):
        self._leave_loop()
        if self.unfinished:
            self._open(len(self.readers))
            self._use(self.consumer)
        rest = self.model.whole(self._seeds(), epoch, epoch, 1, READER)
        loop = Loop([reader.epoch(epoch) for reader in self.readers], rest)
        loop.advance(steps)
        states = [reader.state_dict(consumed=n) for reader, n in zip(self.readers, loop.rows, strict=True)]
        self.checkpoints.append(Checkpoint(states, rest.after(loop.rows), READER))
        loop.finish()
        self.latest, self.is_unread = None, False

    # What the model knows of the readers

    def _open(self, workers):
        self._replace_readers([self.setup.open(self.urls, index, workers) for index in range(workers)])
        self._count_from(0, 0, None)
        self._move_cursor(None)
        self.unfinished = set()

    def _replace_readers(self, readers):
        for reader in self.readers:
            reader.stop()
            reader.join()
        self.readers = readers

    def _count_from(self, epoch, deal, standing):
        self.epoch, self.deal = epoch, deal  # of the next whole loop
        self.standing = standing  # the loaded state, until it is used up
        self.latest, self.is_unread = None, True

    def _move_cursor(self, start, is_known=True):
        """The readers' own cursor is a Loop once it has been read."""
        self.cursor, self.cursor_start, self.cursor_is_known = None, start, is_known

    def _use(self, consumer):
        self.consumer = consumer.suited_to(self.standing.checkpoint.rest.capacity if self.standing else 0)
        self.sources = [self.consumer.on(reader) for reader in self.readers]

    def _keep(self, states, rest, has_ended=False):
        # Full batches are promised, so a rest that begins inside one is cut anew, and is no slice.
        size = self.setup.options["batch_size"] if self.setup.drops_batches else 1
        if any(rows % size for lengths in rest.lengths for rows in lengths):
            return False
        self.checkpoints.append(Checkpoint(states, rest, self.consumer, has_ended))
        return True

    def _seeds(self):
        return [reader.seed for reader in self.readers]

    def _lengths(self):
        def length(source):
            try:
                if self.consumer.kind == "torch dataset" and self.standing:
                    return None  # Its length is that of a whole loop.
                return source.batches_left if self.consumer.kind == "loader" else len(source)
            except TypeError:
                return None

        return [length(source) for source in self.sources]

    def _start(self):
        """The loaded state at which the consumer's next loop starts, if any."""
        return self.cursor_start if self.consumer.kind == "reader" else self.standing

    def _upcoming(self, epoch):
        if start := self._start():
            return self.model.resumed(start, self.consumer)
        return self.model.whole(self._seeds(), epoch, self.deal, self.setup.num_epochs, self.consumer)

    def _current_loop(self):
        if self.consumer.kind == "reader":
            if not self.cursor_is_known:
                self.reset()
            self.loop = self.cursor = self.cursor or self._begin_loop()
        self.loop = self.loop or self._begin_loop()
        self._note_progress()
        return self.loop

    def _begin_loop(self):
        start, rest = self._start(), self._upcoming(self.epoch)
        if not start:
            self.epoch += rest.passes
        self.latest, self.is_unread = Loop(self.sources, rest, start), False
        self.unfinished.add(self.latest)
        return self.latest

    def _note_progress(self):
        loop = self.loop
        if all(loop.has_ended):
            self.unfinished.discard(loop)

    def _use_up_the_state(self):
        had_one, self.standing = self.standing, None
        if had_one and self.consumer.kind == "tf dataset":  # Its length was that of the rest.
            self._use(self.consumer)

    def _leave_loop(self):
        """A peek on some workers alone would leave them in different epochs, so all read on past one."""
        loop = self.loop
        if loop is None:
            return
        is_resumed = self.standing and loop.start is self.standing
        reads_ahead = self.consumer.kind == "tf dataset" or not (
            self.consumer.batch_size or loop is self.cursor
        )
        if is_resumed and reads_ahead:
            loop.finish()
        elif is_resumed or not reads_ahead:
            loop.go_past_a_peek()
        self._note_progress()
        if loop is not self.cursor:
            loop.iterators.clear()
        self.loop = None
        if is_resumed:
            self._use_up_the_state()
