import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from petastorm_repeat.pytorch import ReaderDataset
from tests.support.trainers.run import EPOCHS, real_ids


def loop(run, workers):
    dataset = ReaderDataset(run.reader(), run.batch_size)
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=workers)
    steps, first_epoch = [], 0
    if run.checkpoint:
        first_epoch, state = torch.load(run.checkpoint)
        loader.load_state_dict(state)

    def save(path, epoch):
        if path and run.rank == 0:
            torch.save((epoch, loader.state_dict()), path)

    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            steps.append(real_ids(batch))
            save(run.saves(len(steps)), epoch)
        save(run.saves_after(epoch), epoch + 1)
    return steps


TRAINERS = {"no workers": lambda run: loop(run, 0), "two workers": lambda run: loop(run, 2)}
