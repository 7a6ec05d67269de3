"""What a process takes while it reads: memory, open files, bytes, and CPU time by thread."""

import threading
import time

import psutil


class Watch:
    """It samples from a thread of its own, so a run whose speed counts is not watched."""

    def __init__(self):
        self.process, self.stopped = psutil.Process(), threading.Event()
        self.files_before, self.files, self.seconds_by_thread = self.process.num_fds(), 0, {}
        self.before = self.counts()
        self.sampler = threading.Thread(target=self.sample_until_stopped, daemon=True)
        self.sampler.start()

    def counts(self):
        io = self.process.io_counters()
        cpu = {"cpu": time.process_time(), "consumer": time.thread_time()}
        return {"read": io.read_chars, "written": io.write_chars, **cpu}

    def sample_until_stopped(self):
        while not self.stopped.wait(0.05):
            self.sample()
        self.sample()
        self.own_seconds = time.thread_time()

    def sample(self):
        self.files = max(self.files, self.process.num_fds() - self.files_before)
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        for each in self.process.threads():
            self.seconds_by_thread[each.id, names.get(each.id, "")] = each.user_time + each.system_time

    def stop(self):
        """Call it in the consumer's thread, while the reader's threads live."""
        self.stopped.set()
        self.sampler.join()
        taken = {name: count - self.before[name] for name, count in self.counts().items()}
        for role in ("pump", "worker"):
            taken[role] = sum(s for (_, name), s in self.seconds_by_thread.items() if f"-{role}" in name)
        return taken | {"cpu": taken["cpu"] - self.own_seconds, "files": self.files}
