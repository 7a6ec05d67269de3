"""A sequence that shows what was read from it."""


class Recording:
    def __init__(self, samples):
        self.samples, self.reads = samples, []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        assert type(index) is int and index >= 0
        self.reads.append(index)
        return self.samples[index]
