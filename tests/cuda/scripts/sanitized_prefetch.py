"""Run the Prefetcher under torch's stream sanitizer: `sanitized_prefetch.py FILE`. It writes its findings to FILE."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.cuda import _sanitizer

import batchmove as bm
from tests import drycuda
from tests.helpers import Plain, t

BATCHES = 4
races = []


class MovesItself(Plain):
    def to(self, device, non_blocking=False):
        return MovesItself(x=self.x.to(device, non_blocking=non_blocking).clone())


class NeverWaits(torch.Stream):
    wait_event = wait_stream = lambda *args: None


def make_batch(number):
    return [*(t(3) + number + i for i in range(5)), t(100_000) + number]


def source(prepare=lambda batch: batch):
    return (prepare(make_batch(number)) for number in range(BATCHES))


def use(tensor):
    """Read and then write, as a step might. The host never waits here, since that would hide a later race."""
    assert tensor.is_cuda
    try:
        tensor.clone()
        tensor.zero_()
    except _sanitizer.CUDASanitizerErrors as found:  # here, as the sanitizer's hooks lose an error that unwinds further
        races.extend(map(str, found.errors))


def consume(batches, tensors_of=list):
    """It lets go of each batch, so that memory is reused."""
    for batch in batches:
        for tensor in tensors_of(batch):
            use(tensor)


def on_another_stream():
    batches = iter(bm.Prefetcher(source()))
    consume([next(batches)])
    with torch.cuda.stream(torch.cuda.Stream()):
        consume(batches)


def through_a_users_to():
    batches = source(lambda batch: [MovesItself(x=tensor) for tensor in batch])
    consume(bm.Prefetcher(batches), lambda batch: [part.x for part in batch])


def without_the_wait():
    """The same Prefetcher, but the consumer's stream ignores every request to wait."""
    real = torch.accelerator.current_stream()
    deaf = NeverWaits(stream_id=real.stream_id, device_index=real.device_index, device_type=real.device_type)
    with mock.patch("torch.accelerator.current_stream", return_value=deaf):
        consume(bm.Prefetcher(source()))


CASES = {
    "packed": lambda: consume(bm.Prefetcher(source(), depth=3)),
    "unpacked": lambda: consume(bm.Prefetcher(source(), depth=1, mover=bm.Mover(pack=False))),
    "pinned": lambda: consume(bm.Prefetcher(source(bm.pin))),
    "another stream": on_another_stream,
    "a user's to": through_a_users_to,
    "without the wait": without_the_wait,
}


def observe(case):
    races.clear()
    with drycuda.counting() as calls:
        case()
    torch.cuda.synchronize()  # so that no case inherits the accesses of the last
    return {"races": list(races), **calls}


if __name__ == "__main__":
    _sanitizer.enable_cuda_sanitizer()
    Path(sys.argv[1]).write_text(json.dumps({name: observe(case) for name, case in CASES.items()}))
