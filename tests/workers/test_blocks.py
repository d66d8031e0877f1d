"""A batch is the user's for as long as anything can read it."""

import collections
import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils.dlpack import from_dlpack, to_dlpack

from tests.workers.support import LARGE, Child, block_of, copied, needs_blocks, number_in, numbered, stacked

pytestmark = [needs_blocks, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]


def in_a_graph(batch):
    weights = torch.ones(LARGE, requires_grad=True)
    loss = (weights * batch).sum()
    return lambda: torch.autograd.grad(loss, weights, retain_graph=True)[0]


def in_a_capsule(batch):
    capsules = [to_dlpack(batch)]

    def read():
        tensor = from_dlpack(capsules.pop())
        capsules.append(to_dlpack(tensor))
        return tensor.clone()

    return read


def array_of_a_tensor_that_is_then_shared(batch):
    array = batch.numpy()
    batch.share_memory_()  # as a multiprocessing queue does
    return array.copy


def as_storage(storage):
    return lambda: torch.empty(0).set_(storage).clone()


HOLDERS = {  # each keeps something of the batch but not the batch, and gives a function that reads it
    "view": lambda batch: batch[0, 5::7].clone,
    "detach": lambda batch: batch.detach().clone,
    "numpy": lambda batch: batch.numpy()[:, 3:].copy,
    "dlpack": in_a_capsule,
    "autograd": in_a_graph,
    "storage": lambda batch: as_storage(batch.untyped_storage()),
    "storage slice": lambda batch: as_storage(batch.untyped_storage()[64:640]),
    "shared afterwards": array_of_a_tensor_that_is_then_shared,
}


@pytest.mark.parametrize("collate", [stacked, copied])
def test_a_block_is_used_again_when_its_batch_has_gone(collate):
    seen = [(number_in(batch), block_of(batch)) for batch in numbered(40, collate)]
    assert [number for number, _ in seen] == list(range(40))
    used = {block for _, block in seen}
    assert None not in used and len(used) <= 5


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_outlives_the_tensor_keeps_its_values(holder):
    batches = iter(numbered(30))
    next(batches)
    read = HOLDERS[holder](next(batches))
    assert [number_in(batch) for batch in batches] == list(range(2, 30))
    del batches
    assert number_in(read()) == 1


def test_a_loop_that_keeps_every_batch_does_not_wait():
    batches = list(numbered(20))
    assert [number_in(batch) for batch in batches] == list(range(20))
    assert len({block_of(batch) for batch in batches} - {None}) == 8


def test_a_collate_function_that_keeps_its_results_finds_them_unchanged():
    bank = collections.deque(maxlen=12)

    def collate(rows):
        bank.append(stacked(rows))
        return bank[-1], [number_in(kept) for kept in bank]

    for number, (batch, in_bank) in enumerate(numbered(30, collate)):
        assert number_in(batch) == number and in_bank == list(range(max(0, number - 11), number + 1))
        batch.fill_(-1)


@pytest.mark.parametrize("size", [LARGE, 5_000_000], ids=["large", "huge"])
def test_a_collate_function_that_refills_its_result_does_not_change_earlier_batches(size):
    buffers = []

    def collate(rows):
        buffers[:] = buffers or [torch.utils.data.default_collate([torch.zeros(size)])]
        return buffers[0].fill_(rows[0])

    assert [number_in(batch) for batch in list(numbered(10, collate))] == list(range(10))


def test_a_huge_tensor_that_is_refilled_through_numpy_is_not_taken_for_a_constant():
    tensor = torch.from_numpy(array := np.zeros(5_000_000, np.float32))
    batches = list(numbered(4, lambda rows: array.fill(rows[0]) or tensor))
    assert [number_in(batch) for batch in batches] == [0, 1, 2, 3]


def test_nor_one_in_which_numpy_changes_a_single_value():
    def one_hot(rows):
        tensor.numpy()[1:7] = np.arange(6) == rows[0]
        return tensor

    tensor = torch.zeros(5_000_000)
    assert [int(batch.argmax()) for batch in list(numbered(6, one_hot))] == [1, 2, 3, 4, 5, 6]


def child_that_expects(number, batch):
    return Child(lambda: number_in(batch) == number)


def test_a_forked_child_can_read_a_batch_that_its_parent_has_dropped():
    batches = iter(numbered(30))
    next(batches)
    child = child_that_expects(1, next(batches))
    assert [number_in(batch) for batch in batches] == list(range(2, 30))
    del batches
    assert child.is_content()


def test_a_forked_child_that_drops_a_batch_does_not_give_it_back():
    batches = iter(numbered(30))
    kept = [next(batches), next(batches)]
    assert Child(lambda: kept.clear() is None).is_content()
    assert [number_in(batch) for batch in batches] == list(range(2, 30))
    assert [number_in(batch) for batch in kept] == [0, 1]


def test_a_child_of_the_worker_can_read_a_batch_too():
    children = []

    def collate(rows):
        batch = stacked(rows)
        if rows == [1]:
            children.append(child_that_expects(1, batch))
        return batch, rows == [29] and children[0].is_content()

    assert [is_content for _, is_content in numbered(30, collate)][-1]


def check_and_answer(inbox, outbox):
    batch, _ = inbox.get(timeout=60), inbox.get(timeout=60)
    outbox.put(number_in(batch))


def test_a_batch_can_be_sent_on_to_another_process():
    context = multiprocessing.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    (process := context.Process(target=check_and_answer, args=(inbox, outbox), daemon=True)).start()
    for number, batch in enumerate(numbered(30)):
        if number == 1:
            inbox.put(batch)
    inbox.put("now")
    assert outbox.get(timeout=60) == 1
    process.join(60)


def of_many_sizes(rows):
    """Blocks must grow and shrink, and the second tensor is copied where the first is stacked in place."""
    return stacked(rows), torch.full((LARGE * (12 if rows[0] == 3 else 1 + rows[0] % 2),), float(rows[0]))


class Loop(RuleBasedStateMachine):
    """Keeps, views, overwrites, forks and drops batches at random."""

    def __init__(self):
        super().__init__()
        self.batches, self.readers, self.children = [], [], []

    @initialize(is_persistent=st.booleans(), workers=st.integers(1, 2))
    def start(self, is_persistent, workers):
        self.loader = numbered(1000, of_many_sizes, persistent_workers=is_persistent, num_workers=workers)
        self.new_epoch()

    @rule()
    def new_epoch(self):
        self.epoch = enumerate(self.loader)
        self.keep()

    @rule()
    def keep(self):
        number, batch = next(self.epoch)
        self.batches.append((number, batch))

    @rule(count=st.integers(1, 12))
    def go_on(self, count):
        for _ in range(count):
            number, batch = next(self.epoch)
            assert [number_in(part) for part in batch] == [number, number]
            batch[0].fill_(-1)

    @precondition(lambda self: self.batches)
    @rule(holder=st.sampled_from(list(HOLDERS)))
    def keep_only_a_part(self, holder):
        number, batch = self.batches.pop()
        self.readers.append((number, HOLDERS[holder](batch[0])))

    @rule(place=st.integers(0, 3), kind=st.sampled_from(["batches", "readers"]))
    def drop(self, place, kind):
        del getattr(self, kind)[place : place + 2]

    @precondition(lambda self: self.batches)
    @rule()
    def fork_and_drop(self):
        number, batch = self.batches.pop()
        self.children.append(child_that_expects(number, batch[0].numpy()))

    @invariant()
    def nothing_has_changed(self):
        assert all(number_in(part) == number for number, batch in self.batches for part in batch)
        assert all(number_in(read()) == number for number, read in self.readers)

    def teardown(self):
        self.loader = self.epoch = None
        answers = [child.is_content() for child in self.children]
        assert all(answers)
        self.nothing_has_changed()


test_law_no_batch_ever_changes = Loop.TestCase
test_law_no_batch_ever_changes.settings = settings(max_examples=8, stateful_step_count=25)
