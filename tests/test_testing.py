import pytest
import torch
from torch_geometric.data import Batch

from batchmove.testing import check_handler
from tests.helpers import Frozen, graph, t, text_batch
from tests.test_registry import Lattice, Ragged


def lattice():
    return Lattice(values=t(7), ends=[1, 5, 7])


def test_sound_handlers_pass(registry):
    registry.register(Lattice, Ragged())
    for example in (lattice(), Frozen(t(3), ["a", "b", "c"]), text_batch(), Batch.from_data_list([graph(2), graph(3)])):
        assert check_handler(example, registry=registry) is None


def mutate(self, obj, children):
    obj.ends.append(9)
    return Lattice(values=children["values"], ends=obj.ends)


@pytest.mark.parametrize(
    ("fault", "law"),
    [
        ({"rebuild": mutate}, "changed the example: 'ends.3'"),
        ({"rebuild": lambda s, o, c: Lattice(values=c["values"])}, "'ends' is missing"),
        ({"rebuild": lambda s, o, c: Lattice(**vars(o))}, "'values' did not move"),
        ({"flatten": lambda s, o: {}, "rebuild": lambda s, o, c: Lattice(**vars(o))}, "'values' is left behind"),
        ({"take": lambda s, o, a, b: o}, "sizes"),
        ({"concat": lambda s, shards: Ragged().concat(shards[::-1])}, "concat does not undo"),
    ],
)
def test_each_broken_law_is_named(registry, fault, law):
    registry.register(Lattice, type("Broken", (Ragged,), fault)())
    with pytest.raises(AssertionError, match=law):
        check_handler(lattice(), registry=registry)


def test_a_handler_is_checked_wherever_its_type_lies(registry):
    registry.register(Lattice, type("Hiding", (Ragged,), {"flatten": lambda s, o: {}})())
    with pytest.raises(AssertionError, match=r"'k\.values' is left behind"):
        check_handler({"k": lattice()}, registry=registry)


@pytest.mark.parametrize(
    ("function", "law"),
    [
        (lambda obj, device: obj, "moved nothing"),
        (lambda obj, device: vars(obj).update(values=torch.empty(7, device=device)) or obj, "changed the example"),
    ],
)
def test_broken_functions_are_named(registry, function, law):
    registry.register(Lattice, function)
    with pytest.raises(AssertionError, match=law):
        check_handler(lattice(), registry=registry)
