import gc
import pickle
import threading
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import batchmove as bm
from tests import simdev
from tests.accelerator.device import DEVICE, costs, only_simulated
from tests.helpers import Frozen, Pair, Plain, assert_same, notes, t


def batch(number, large=100_000):
    return {"small": [t(3) + number + i for i in range(5)], "large": t(large) + number}


def consume(batches):
    """Through a copy, since only copies are deferred; and letting go of each batch, so that memory is reused."""
    return [{"small": [x.clone() for x in b["small"]], "large": b["large"].clone()} for b in batches]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("pack", [None, False])
def test_values_are_right_with_no_sync_and_nothing_pageable(depth, pin, pack):
    source = (bm.pin(batch(n)) if pin else batch(n) for n in range(9))
    with costs(host_syncs=0, h2d_pageable=0, h2d=9 * (2 if pack is None else 6)):
        results = consume(bm.Prefetcher(source, depth=depth, mover=bm.Mover(pack=pack)))
    assert results[0]["large"].device == DEVICE
    assert_same(results, [batch(n) for n in range(9)])


def test_it_reads_no_further_ahead_than_its_depth():
    drawn = []
    batches = iter(bm.Prefetcher((drawn.append(n) or batch(n) for n in range(9)), DEVICE, depth=2))
    assert [len(drawn), *((next(batches), len(drawn))[1] for _ in range(3))] == [0, 3, 4, 5]


@pytest.mark.parametrize("pin", [False, True])
def test_a_source_that_refills_one_buffer(pin):
    def refill():
        buffer = bm.pin(batch(0)) if pin else batch(0)
        buffer |= {"kept": t(1), "array": t(1).numpy()}
        for number in range(6):
            for key in ("kept", "array"):
                buffer[key][0] = number
            torch._foreach_copy_([*buffer["small"], buffer["large"]], [*batch(number)["small"], batch(number)["large"]])
            yield buffer

    results = list(bm.Prefetcher(refill(), mover=bm.Mover(keep=["kept"])))
    assert_same(consume(results), [batch(n) for n in range(6)])
    assert [(b["kept"].item(), b["array"].item()) for b in results] == [(n, n) for n in range(6)]


def test_users_handlers_and_to_methods_see_values(registry):
    class Own(Plain):
        def to(self, device, non_blocking=False):
            return Own(x=self.x.to(device, non_blocking=non_blocking) + 1)

    class Doubling(bm.Fields):
        def rebuild(self, obj, children):
            return Plain(x=children["x"] * 2)

    registry.register(Plain, Doubling("x"))
    results = bm.Prefetcher([(Plain(x=t(3) + n), Own(x=t(3) + n)) for n in range(5)], mover=bm.Mover(registry=registry))
    assert_same([(a.x, b.x) for a, b in results], [((t(3) + n) * 2, t(3) + n + 1) for n in range(5)])


@pytest.mark.parametrize("in_the_source", [True, False])
def test_an_exception_arrives_at_its_own_position(in_the_source):
    class Broken:
        def to(self, device):
            raise KeyError("mine")

    def source():
        yield from map(batch, range(3))
        yield {}["mine"] if in_the_source else batch(3) | {"broken": Broken()}

    results = []
    with pytest.raises(KeyError, match="mine") as caught:
        for item in bm.Prefetcher(source()):
            results += consume([item])
    assert_same(results, [batch(n) for n in range(3)])
    assert in_the_source or "'broken'" in notes(caught.value)


@pytest.mark.parametrize("how", ["break", "error", "interrupt"])
def test_leaving_early_leaves_nothing_behind(how):
    def source():
        for number in range(9):
            if how == "interrupt" and number == 4:
                raise KeyboardInterrupt
            yield batch(number)

    def loop():
        for _ in bm.Prefetcher(source()):
            if how == "break":
                break
            assert how != "error"

    gc.collect()
    threads = set(threading.enumerate())
    with costs(live_bytes=0):
        try:
            loop()
        except (AssertionError, KeyboardInterrupt):
            assert how != "break"
    reusing = [torch.full((size,), -1.0, device=DEVICE) for size in (3, 100_000) for _ in range(20)]
    torch.accelerator.synchronize()
    assert all((tensor.cpu() == -1).all() for tensor in reusing) and set(threading.enumerate()) <= threads


@only_simulated
def test_memory_is_flat_over_a_thousand_batches():
    samples = []
    for number, item in enumerate(bm.Prefetcher([t(4) + n + i for i in range(64)] for n in range(1000))):
        item[0].sum()
        if number in (50, 990):
            samples.append({name: simdev.stats()[name] for name in ("live_bytes", "pinned_blocks")})
    assert samples[0] == samples[1]
    assert [simdev.stats()[name] for name in ("h2d", "h2d_pageable", "host_syncs")] == [1000, 0, 0]


def test_a_consumer_on_a_stream_of_its_own():
    batches = iter(bm.Prefetcher(map(batch, range(6))))
    results = consume([next(batches)])
    with torch.Stream(DEVICE):
        results += consume(batches)
    torch.accelerator.synchronize()
    assert_same(results, [batch(n) for n in range(6)])


def test_it_keeps_len_and_set_epoch_and_pickles_while_running():
    prefetcher = bm.Prefetcher(DataLoader(range(6), 2, sampler=DistributedSampler(range(6), 1, 0)))
    prefetcher.set_epoch(3)
    running = iter(prefetcher)
    first = next(running)
    twin = pickle.loads(pickle.dumps(prefetcher))
    assert len(twin) == 3 and twin.sampler.epoch == 3 and first.device == DEVICE
    assert_same(list(twin), [first, *running])


def test_a_source_that_refills_a_buffer_on_the_device_or_in_a_kept_dict():
    buffer = {"there": t(1).to(DEVICE), "meta": {"n": t(1)}}

    def refill():
        for number in range(5):
            buffer["there"].fill_(number), buffer["meta"]["n"].fill_(number)
            yield buffer

    results = list(bm.Prefetcher(refill(), mover=bm.Mover(keep=["meta"])))
    assert [(b["there"].item(), b["meta"]["n"].item()) for b in results] == [(n, n) for n in range(5)]


def test_a_failed_copy_is_raised_in_its_turn_and_the_source_is_drawn_from_as_on_the_other_ranks():
    class Unmovable(Plain):
        def to(self, device):
            raise ValueError("cannot be moved")

    def source():
        for number in range(9):
            drawn.append(number)
            yield Unmovable(x=t(1)) if number == 2 else t(1)

    drawn, counts = [], []
    with pytest.raises(Exception, match="cannot be moved"):
        for _ in bm.Prefetcher(source(), DEVICE, depth=2):
            counts.append(len(drawn))
    assert counts == [3, 4]


@pytest.mark.parametrize("holder", [Frozen, Plain, OrderedDict, lambda x: Pair(x, None), lambda x: deque([[x]])])
@pytest.mark.parametrize("form", [lambda tensor: tensor, torch.Tensor.numpy], ids=["tensor", "array"])
def test_a_kept_part_of_any_type_survives_a_source_that_refills_it(holder, form):
    buffer = t(1)
    source = ({"x": buffer.fill_(n), "host": holder(x=form(buffer))} for n in range(5))
    results = list(bm.Prefetcher(source, mover=bm.Mover(keep=["host"])))
    assert_same([result["host"] for result in results], [holder(x=form(t(1) + n)) for n in range(5)])


def test_what_a_types_own_rule_or_to_leaves_on_the_host_survives_too(registry):
    class Own(Plain):
        def to(self, device):
            self.x = self.x.to(device)

    sizes = torch.zeros(1, dtype=torch.int64)
    source = ((Own(x=t(2), n=sizes.fill_(n)), Frozen(t(n), sizes)) for n in range(1, 6))
    registry.register(Frozen, bm.Fields("x", "y", keep=["y"]))
    results = list(bm.Prefetcher(source, mover=bm.Mover(registry=registry)))
    assert [(own.n.item(), record.y.item()) for own, record in results] == [(n, n) for n in range(1, 6)]


def test_a_kept_vocabulary_or_corpus_is_not_copied():
    vocabulary, corpus = dict.fromkeys(range(5000), t(1)), None
    for _ in range(1000):
        corpus = Plain(x=t(1), next=corpus)
    source = ({"x": t(1), "vocabulary": vocabulary, "corpus": corpus} for _ in range(2))
    for result in bm.Prefetcher(source, mover=bm.Mover(keep=["vocabulary", "corpus"])):
        assert result["vocabulary"] is vocabulary and result["corpus"] is corpus


@pytest.mark.parametrize(
    ("base", "options"),
    [(list, {}), (DataLoader, {"num_workers": 1}), (bm.DatasetLoader, {"batch_size": 1, "num_workers": 1})],
)
def test_a_subclass_that_refills_a_buffer_in_its_own_iter(base, options):
    class Refilling(base):
        def __iter__(self):
            buffer = bm.pin(t(100_000))
            return (buffer.fill_(int(number)) for number in super().__iter__())

    results = [x.clone() for x in bm.Prefetcher(Refilling(range(5), **options))]
    assert [x.cpu()[0].item() for x in results] == [0, 1, 2, 3, 4]


def test_what_is_copied_against_a_refill_keeps_its_form():
    class Boxes(torch.Tensor):
        pass

    boxes, weight = t(4).as_subclass(Boxes), torch.nn.Parameter(t(2).to(DEVICE))
    boxes.canvas = 3
    source = {"boxes": boxes, "weight": weight, "columns": t(2, 3).numpy().T}
    (result,) = bm.Prefetcher(iter([source]), mover=bm.Mover(keep=["boxes"]))
    assert result["boxes"].canvas == 3 and result["weight"] is weight and result["columns"].flags.f_contiguous


def test_a_mapped_corpus_is_not_read_into_memory(tmp_path):
    np.save(tmp_path / "corpus.npy", np.arange(9))
    corpus = np.load(tmp_path / "corpus.npy", mmap_mode="r")
    (result,) = bm.Prefetcher(iter([Plain(x=t(1), corpus=corpus)]))
    assert result.corpus is corpus


def test_an_epoch_that_a_trainer_cuts_short_is_not_overwritten_by_the_next():
    class Limited(bm.Prefetcher):
        def _batches_wanted(self):
            return 2

    buffer, results = bm.pin(t(100_000)), []
    for start in (0, 10):
        batches = iter(Limited(buffer.fill_(start + number) for number in range(5)))
        results += [next(batches).clone(), next(batches).clone()]
        del batches
    assert [x.cpu()[0].item() for x in results] == [0, 1, 10, 11]
