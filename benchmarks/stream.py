"""What IterableLoader adds to each batch of its source, for seeding it and for checking a resume."""

import time

import torch

import batchmove as bm

STEPS, REPEATS = 2000, 5
BATCHES = {
    "two small tensors": (torch.randn(32, 16), torch.arange(32)),
    "text": {"input_ids": torch.randint(30_000, (32, 512)), "mask": torch.ones(32, 512), "y": torch.arange(32)},
    "images": (torch.randn(64, 3, 224, 224), torch.arange(64)),
}


def microseconds(batches):
    def once():
        started = time.process_time()
        for _ in batches:
            pass
        return (time.process_time() - started) / STEPS * 1e6

    return min(once() for _ in range(REPEATS))


if __name__ == "__main__":
    torch.set_num_threads(1)
    stock = microseconds(torch.utils.data.DataLoader(torch.randn(32 * STEPS, 16), 32))
    print(f"A DataLoader takes {stock:.0f} µs for 32 rows of a tensor.")
    sources = {f"a list of {name}": [batch] * STEPS for name, batch in BATCHES.items()}
    sources["a function of two small tensors"] = lambda: iter(sources["a list of two small tensors"])
    for name, source in sources.items():
        added = microseconds(bm.IterableLoader(source))
        print(f"{name}: {added:.0f} µs a batch, {added / stock:.1f} times that")
