"""A Prefetcher around a loader that accelerate has prepared. accelerate must behave as it does without one."""

import copy

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import batchmove as bm
from tests.accelerator.device import DEVICE

pytestmark = [pytest.mark.parametrize("depth", [1, 3]), pytest.mark.parametrize("dispatch", [False, True])]


@pytest.fixture(autouse=True)
def _forget_accelerates_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepared(stateful, dispatch, rows=19):
    config = DataLoaderConfiguration(use_stateful_dataloader=stateful, dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, dataloader_config=config)
    return accelerator, accelerator.prepare_data_loader(DataLoader(torch.arange(rows), 2), device_placement=dispatch)


@pytest.mark.parametrize("stateful", [False, True])
def test_optimizer_steps_and_the_remainder_come_with_the_same_batches(depth, dispatch, stateful):
    def two_epochs(wrap):
        accelerator, loader = prepared(stateful, dispatch)
        state, steps, loader = accelerator.gradient_state, [], wrap(loader)
        for _ in range(2):
            for batch in loader:
                with accelerator.accumulate(torch.nn.Identity()):
                    steps.append((batch.tolist(), accelerator.sync_gradients, state.end_of_dataloader, state.remainder))
            assert not state.in_dataloader
        return steps

    prefetched = two_epochs(lambda loader: bm.Prefetcher(loader, DEVICE, depth=depth))
    assert prefetched == two_epochs(lambda loader: loader)
    assert [number for number, step in enumerate(prefetched) if step[1]] == [3, 7, 9, 13, 17, 19]


def test_both_the_prefetcher_and_accelerate_save_the_state_of_the_batch_in_use(depth, dispatch):
    _, loader = prepared(True, dispatch)
    expected = [copy.deepcopy(loader.state_dict()) for _ in loader]
    _, loader = prepared(True, dispatch)
    prefetcher = bm.Prefetcher(loader, DEVICE, depth=depth)
    states = [(prefetcher.state_dict(), copy.deepcopy(loader.state_dict())) for _ in prefetcher]
    assert states == list(zip(expected, expected, strict=True))


def test_it_has_a_state_only_if_the_loader_is_stateful(depth, dispatch):
    assert not hasattr(bm.Prefetcher(prepared(False, dispatch)[1], DEVICE, depth=depth), "state_dict")


@pytest.mark.parametrize(
    "between",
    [lambda loader: (batch for _ in range(2) for batch in loader), lambda loader: bm.Prefetcher(loader, DEVICE)],
)
def test_the_last_optimizer_step_is_taken_with_something_between_the_two(depth, dispatch, between):
    accelerator, loader = prepared(False, dispatch)
    stepped = []
    for number, _ in enumerate(bm.Prefetcher(between(loader), DEVICE, depth=depth)):
        with accelerator.accumulate(torch.nn.Identity()):
            stepped += [number] * accelerator.sync_gradients
    assert stepped in ([3, 7, 9], [3, 7, 9, 13, 17, 19])
