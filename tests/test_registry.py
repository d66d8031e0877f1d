import concurrent.futures
import pickle
import sys

import numpy as np
import pytest
import torch

import batchmove as bm
from tests.handlers.test_containers import Mirrored
from tests.helpers import Plain, assert_same, graph, notes, run, t


class Utterances(Plain):
    pass


class Lattice(Plain):
    pass


class Ragged(bm.Handler):
    def flatten(self, obj):
        return {"values": obj.values}

    def rebuild(self, obj, children):
        return Lattice(values=children["values"], ends=obj.ends)

    def size(self, obj):
        return len(obj.ends)

    def take(self, obj, start, stop):
        first = obj.ends[start - 1] if start else 0
        return Lattice(
            values=obj.values[first : obj.ends[stop - 1]], ends=[end - first for end in obj.ends[start:stop]]
        )

    def concat(self, shards):
        starts = np.cumsum([0, *(shard.ends[-1] for shard in shards)]).tolist()
        ends = [end + start for shard, start in zip(shards, starts, strict=False) for end in shard.ends]
        return Lattice(values=torch.cat([shard.values for shard in shards]), ends=ends)


def test_fields_serve_every_operation(registry):
    registry.register(Utterances, bm.Fields("audio", "lengths", "ids", keep=["lengths"], dims={"audio": 1}))
    batch = Utterances(audio=t(9, 3), lengths=t(3), ids=["a", "b", "c"], table=t(50))
    last = bm.scatter({"u": batch}, ["cpu", "meta"], registry=registry)[1]["u"]
    assert last.audio.is_meta and last.audio.shape == (9, 1) and last.lengths.tolist() == [2]
    assert last.ids == ["c"] and last.table is batch.table
    assert_same(bm.concat(bm.split(batch, 3, registry=registry), registry=registry), batch)


def test_fields_name_what_is_missing(registry):
    registry.register(Utterances, bm.Fields("audoi"))
    with pytest.raises(bm.BatchMoveError, match=r"'u'.*'audoi'.*\['audio'\]"):
        bm.move({"u": Utterances(audio=t(1))}, "meta", registry=registry)


def test_a_handler_with_samples_of_its_own(registry):
    registry.register(Lattice, Ragged())
    batch = {"lattice": Lattice(values=t(7), ends=[1, 5, 7]), "y": t(3)}
    shards = bm.split(batch, 2, registry=registry)
    assert_same(shards[1], {"lattice": Lattice(values=t(7)[5:], ends=[2]), "y": t(3)[2:]})
    assert_same(bm.concat(shards, registry=registry), batch)


def test_a_function_decides_moving_only(registry):
    @registry.register(Lattice)
    def _(lattice, device):
        return Lattice(x=lattice.x.to(device), seen=device)

    moved = bm.move(Lattice(x=t(4)), "meta", registry=registry, dtype=torch.float16)
    assert moved.seen == torch.device("meta") and moved.x.dtype is torch.float16
    assert bm.split(Lattice(x=t(4)), 2, registry=registry)[1].x.tolist() == [2, 3]
    with pytest.raises(bm.BatchMoveError, match=r"'hidden'.*Lattice.*nothing can open"):
        bm.split({"hidden": Lattice(get=lambda: t(4)), "y": t(4)}, 2, registry=registry)


def test_arrays_become_tensors_if_asked(registry):
    registry.register(np.ndarray, lambda array, device: torch.from_numpy(array).to(device))
    assert [shard[0].is_meta for shard in bm.scatter([np.ones(2)], ["meta"] * 2, registry=registry)] == [True] * 2


def test_the_nearest_class_wins_and_an_own_to_outranks_those_above(registry):
    class Middle(Lattice):
        def to(self, device):
            return "to"

    class Bottom(Middle):
        pass

    registry.register(Plain, lambda obj, device: "plain")
    registry.register(Bottom, lambda obj, device: "bottom")
    assert bm.move([Lattice(), Middle(), Bottom()], "meta", registry=registry) == ["plain", "to", "bottom"]


@pytest.mark.parametrize(
    ("key", "obj"),
    [(dict, {}), (torch.Tensor, t(1)), (torch.nn.Module, torch.nn.ReLU()), ("torch_geometric.data.Data", graph(2))],
)
def test_a_users_registration_outranks_the_built_in_one_and_clears_the_cache(registry, key, obj):
    bm.move([obj], "meta", registry=registry)
    registry.register(key, lambda obj, device: "mine")
    assert bm.move([obj], "meta", registry=registry) == ["mine"]


def test_a_dotted_name_imports_nothing(registry):
    registry.register("not_installed.batches.Batch", lambda obj, device: "found")
    late = type("Batch", (), {"__module__": "not_installed.batches"})
    assert bm.move(late(), "cpu", registry=registry) == "found" and "not_installed" not in sys.modules


@pytest.mark.parametrize("again", [Lattice, f"{__name__}.Lattice"])
def test_a_duplicate_needs_replace(registry, again):
    registry.register(Lattice, lambda obj, device: 1)
    with pytest.raises(bm.BatchMoveError, match=r"Lattice is already registered.*replace=True"):
        registry.register(again, lambda obj, device: 2)
    registry.register(again, lambda obj, device: 3, replace=True)
    assert bm.move(Lattice(), "cpu", registry=registry) == 3


def test_copies_are_independent_and_pickle_with_lambdas(registry):
    registry.register(Lattice, lambda obj, device: 1)
    copy = registry.copy()
    copy.register(Lattice, lambda obj, device: 2, replace=True)
    movers = pickle.loads(pickle.dumps([bm.Mover(registry=registry), bm.Mover(registry=copy)]))
    assert [mover(Lattice(), "cpu") for mover in movers] == [1, 2]


def test_the_default_registry_can_be_copied():
    class Mine:
        pass

    bm.register(Mine, lambda obj, device: "default")
    assert bm.move(Mine(), "cpu", registry=bm.Registry.default().copy()) == "default"
    assert isinstance(bm.move(Mine(), "cpu", registry=bm.Registry()), Mine)


def test_registering_while_others_move(registry):
    def work(number):
        obj = type(f"Type{number}", (), {})()
        bm.move(obj, "cpu", registry=registry)
        registry.register(type(obj), lambda obj, device: number)
        return bm.move(obj, "cpu", registry=registry)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(200))) == list(range(200))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("method", ["flatten", "rebuild", "size", "take"])
def test_an_error_in_a_handler_keeps_its_type_and_gains_the_path(registry, method):
    registry.register(Lattice, type("Broken", (Ragged,), {method: lambda *args: 1 / 0})())
    with pytest.raises(ZeroDivisionError) as caught:
        bm.scatter({"a": {"b": Lattice(values=t(2), ends=[1, 2])}}, ["meta"] * 2, registry=registry)
    assert "'a.b'" in notes(caught.value)


@pytest.mark.parametrize(
    ("key", "handler", "cause"),
    [
        (Lattice(), len, "takes a class"),
        ("Lattice", len, "dotted name"),
        (Lattice, "x", "a handler is"),
        (Lattice, bm.Handler(), "flatten or rebuild"),
        (Lattice, type("Half", (bm.Fields,), {"size": len})("x"), "take or concat"),
    ],
)
def test_bad_registrations_are_named(registry, key, handler, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        registry.register(key, handler)


def test_a_function_that_returns_nothing_is_an_error(registry):
    registry.register(Lattice, lambda obj, device: None)
    with pytest.raises(bm.BatchMoveError, match=r"'0'.*returned None"):
        bm.move([Lattice()], "meta", registry=registry)


def test_fields_behind_a_setter_leave_the_original_alone(registry):
    class Indirect(Plain):
        x = property(lambda self: self.store.x, lambda self, value: setattr(self.store, "x", value))

    registry.register(Indirect, bm.Fields("x"))
    batch = Indirect(store=Plain(x=t(2)))
    assert bm.move(batch, "meta", registry=registry).x.is_meta and batch.x.is_cpu


def test_fields_of_a_dict_that_mirrors_its_items(registry):
    registry.register(Mirrored, bm.Fields("x"))
    moved = bm.move(Mirrored(x=t(2)), "meta", registry=registry)
    assert moved["x"] is moved.x and moved.x.is_meta


def test_a_handler_that_cannot_be_sent_to_a_spawned_process_is_an_error_where_it_is_needed():
    said = dict(line.partition(" ")[::2] for line in run("tests/scripts/unsendable_handlers.py").splitlines())
    assert (said["Imported"], said["Late"], said["SimpleNamespace"]) == ("4.0", "4.0", "8.0")
    for name in ("Guarded", "Replaced"):
        assert "cannot move 'part': its handler could not be sent" in said[name] and "'LOCK' is a lock" in said[name]
