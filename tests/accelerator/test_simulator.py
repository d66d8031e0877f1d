"""The simulator must show the races that the other tests rely on it to show."""

import pytest
import torch

from tests import simdev
from tests.accelerator.device import DEVICE

pytestmark = [pytest.mark.only_simulated, pytest.mark.parametrize("cured", [True, False])]


def pinned(value):
    return torch.full((8,), float(value)).pin_memory()


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def test_a_staging_buffer_that_is_reused_too_early(cured):
    host = pinned(1)
    tensor = host.to(DEVICE, non_blocking=True)
    if cured:
        torch.accelerator.synchronize()
    host.fill_(2)
    assert holds(tensor, 1) == cured


def test_a_missing_wait(cured):
    simdev.reset()
    with torch.Stream(DEVICE) as side:
        tensor = pinned(1).to(DEVICE, non_blocking=True)
    if cured:
        torch.accelerator.current_stream().wait_stream(side)
    assert holds(tensor * 1, 1) == cured


def test_memory_that_the_consumer_has_not_finished_with(cured):
    simdev.reset(eager_side_streams=True)
    side, main, results = torch.Stream(DEVICE), torch.accelerator.current_stream(), []
    for value in range(3):
        buffer = torch.empty(8, device=DEVICE)
        if cured:
            side.wait_stream(main)
        with side:
            buffer.copy_(pinned(value), non_blocking=True)
        main.wait_stream(side)
        results.append(buffer.clone())
        del buffer
    assert all(holds(result, value) for value, result in enumerate(results)) == cured


def test_a_batch_that_is_dropped_while_its_copy_is_queued(cured):
    simdev.reset()
    side, buffer = torch.Stream(DEVICE), torch.empty(8, device=DEVICE)
    with side:
        buffer.copy_(pinned(1), non_blocking=True)
    if cured:
        torch.accelerator.current_stream().wait_stream(side)
    del buffer
    unrelated = torch.full((8,), 9.0, device=DEVICE)
    torch.accelerator.synchronize()
    assert holds(unrelated, 9) == cured
