"""Every resumable loader, and a way to tell its batches apart."""

import functools

import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.helpers import bucket, data, stream_dataset, text_dataset


class Counting:
    """A stream without a length, which is different in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (torch.tensor([100 * self.epoch + step]) for step in range(6))


class Seekable(Counting):
    """It can go on from a state of its own, and counts the batches that it makes."""

    first = next = made = 0

    def __iter__(self):
        self.next, self.first = self.first, 0
        return self._batches()

    def _batches(self):
        while self.next < 6:
            self.next, self.made = self.next + 1, self.made + 1
            yield torch.tensor([100 * self.epoch + self.next - 1])

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.first = int(state["next"])


def budget(example, count, so_far):
    return so_far + len(example.text)


UNSEEDED = {
    "bucket": lambda **ranks: bm.TorchtextLoader(bucket(text_dataset()), **ranks),
    "token budget": lambda **ranks: bm.TorchtextLoader(bucket(text_dataset(), 25, batch_size_fn=budget), **ranks),
    "bptt": lambda **ranks: bm.TorchtextLoader(data.BPTTIterator(stream_dataset(), 4, 5), **ranks),
    "dataset": lambda **ranks: bm.DatasetLoader(range(23), 4, shuffle=True, **ranks),
    "dataset with a budget": lambda **ranks: bm.DatasetLoader(
        range(23), max_tokens=30, lengths=lambda row: 1 + row * 7 % 9, shuffle=True, **ranks
    ),
    "stream": lambda **ranks: bm.IterableLoader(Counting(), shard=True, **ranks),
    "shuffled DataLoader": lambda **ranks: bm.IterableLoader(DataLoader(range(12), 2, True), shard=True, **ranks),
}
LOADERS = {kind: functools.partial(make, seed=0) for kind, make in UNSEEDED.items()}


def identify(batch):
    tensor = batch if isinstance(batch, torch.Tensor) else batch.row if hasattr(batch, "row") else batch.text
    return tensor.flatten().tolist()


def check_resume(make, tmp_path, sets_epoch):
    """Stop after each batch of two epochs in turn; what follows must be what an uninterrupted run gives."""

    def batches(loader, first_epoch, count):
        for epoch in range(first_epoch, 9):
            if sets_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                yield epoch, identify(batch)
                if not (count := count - 1):
                    return

    steps = len(list(make()))
    whole = [batch for _, batch in batches(make(), 0, 3 * steps)]
    stopped = make()
    for done, (epoch, _) in enumerate(batches(stopped, 0, 2 * steps), 1):
        torch.save(stopped.state_dict(), tmp_path / "state.pt")
        resumed = make()
        resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
        assert [batch for _, batch in batches(resumed, epoch, 3 * steps - done)] == whole[done:], done
