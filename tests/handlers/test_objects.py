import dataclasses
import enum
import functools
import logging

import attrs
import msgspec
import numpy as np
import optree
import pydantic
import pytest
import torch
from torch.utils import _pytree

import batchmove as bm
from tests.helpers import Plain, notes, t, text_dataset


def test_cached_and_undeclared_attributes_move():
    @dataclasses.dataclass
    class Sample:
        x: torch.Tensor

        @functools.cached_property
        def mask(self):
            return self.x > 0

    sample = Sample(t(2))
    sample.added = sample.mask + 1
    assert [value.is_meta for value in vars(bm.move(sample, "meta")).values()] == [True] * 3


def test_converters_validators_and_hooks_do_not_run_again():
    calls = []

    @attrs.frozen
    class Attrs:
        _x: object = attrs.field(converter=lambda x: calls.append(1) or x)

    class Struct(msgspec.Struct, frozen=True):
        x: object

        def __post_init__(self):
            calls.append(2)

    one, two = bm.move((Attrs(t(2)), Struct(t(2))), "meta")
    assert one._x.is_meta and two.x.is_meta and calls == [1, 2]


def test_pydantic_extras_and_private_attributes():
    class Model(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow"):
        x: torch.Tensor
        tag: str = ""
        _hidden: object = pydantic.PrivateAttr(default_factory=lambda: t(3))

    model = Model(x=t(2), lengths=t(2), more=t(2))
    moved = bm.move(model, "meta", keep=["lengths"])
    moved.tag = "set on the copy"
    assert moved.x.is_meta and moved.more.is_meta and moved._hidden.is_meta and moved.lengths.is_cpu
    assert "tag" not in model.model_fields_set


def test_inherited_and_private_slots():
    class Base:
        __slots__ = ("__x",)

        def __init__(self):
            self.__x = t(2)

    class Child(Base):
        pass

    child = Child()
    child.y = t(3)
    moved = bm.move(child, "meta")
    assert moved._Base__x.is_meta and moved.y.is_meta


def test_shared_state_is_kept_by_reference():
    class Colour(enum.Enum):
        RED = (t(1),)

    module, dataset = torch.nn.Linear(1, 1), text_dataset()
    dataset.fields["text"].vocab.vectors = t(3)
    shared = [module, torch.optim.SGD(module.parameters()), dataset, dataset.fields["text"], Colour.RED, Plain]
    shared += [dataset.fields["text"].vocab, iter([t(1)]), len, logging.getLogger(), bm.Mover()]
    with pytest.warns(bm.BatchMoveWarning, match="'1' is a Module"):
        moved = bm.move([t(1), *shared], "meta")
    assert all(new is old for new, old in zip(moved[1:], shared, strict=True)) and module.weight.is_cpu


def test_an_object_that_owns_a_resource_is_not_copied():
    closed = []

    class Handle(Plain):
        def __del__(self):
            closed.append(self)

    handle = Handle(x=t(2))
    with pytest.warns(bm.BatchMoveWarning, match=r"'file'.*__del__.*register\(Handle"):
        assert bm.move({"file": handle, "y": t(1)}, "meta")["file"] is handle
    assert closed == [] and handle.x.is_cpu
    assert bm.move({"file": handle}, "meta", keep=["file"])["file"] is handle


def test_an_object_array_of_tensors_is_named():
    array = np.empty(1, object)
    array[0] = t(2)
    with pytest.warns(bm.BatchMoveWarning, match="'ragged'"):
        bm.move({"ragged": array}, "meta")


class WithProperties:
    fields = ("x", "lengths", "doubled")

    def __init__(self):
        self._x, self._store, self.unnamed = t(2), {"lengths": t(2)}, t(3)

    x = property(lambda self: self._x)
    lengths = property(lambda self: self._store["lengths"])
    doubled = property(lambda self: self._x * 2)


def test_fields_are_read_through_properties():
    batch = WithProperties()
    moved = bm.move(batch, "meta")
    assert all(getattr(moved, name).is_meta and getattr(batch, name).is_cpu for name in (*batch.fields, "unnamed"))


@pytest.mark.parametrize("name", ["x", "lengths"])
def test_a_rule_names_the_property_and_not_its_storage(name):
    class Simple(WithProperties):
        fields = ("x", "lengths")

    moved = bm.move(Simple(), "meta", keep=[name])
    assert {key: getattr(moved, key).is_cpu for key in Simple.fields} == {key: key == name for key in Simple.fields}


def test_a_property_that_cannot_follow_is_named():
    class Computed(Plain):
        fields = ("x",)
        x = property(lambda self: torch.ones(2))

    with pytest.warns(bm.BatchMoveWarning, match="'x' is a read-only property"):
        assert bm.move(Computed(y=t(1)), "meta").y.is_meta


class InPlace(Plain):
    def to(self, device):
        for index, item in enumerate(self.inner["items"]):
            self.inner["items"][index] = item.to(device)


def test_an_in_place_to_cannot_reach_the_callers_containers():
    batch = InPlace(inner={"items": [t(2)]}, left=t(2))
    moved = bm.move(batch, "meta", dtype=torch.float16)
    assert batch.inner["items"][0].is_cpu and moved.left.is_cpu
    assert moved.inner["items"][0].is_meta and moved.inner["items"][0].dtype is torch.float16


def test_to_is_called_once_and_as_its_signature_allows():
    class ByKeyword(Plain):
        def to(self, dtype=None, *, device):
            calls.append((dtype, device))
            return ByKeyword(x=self.x.to(device))

    calls, part = [], ByKeyword(x=t(2))
    first, second = bm.move([part, part], "meta")
    assert first is second and calls == [(None, torch.device("meta"))]


def test_a_field_named_to_is_no_method():
    @dataclasses.dataclass(slots=True)
    class Edge:
        to: torch.Tensor

    assert bm.move(Edge(t(2)), "meta").to.is_meta


def test_a_type_error_inside_to_is_not_swallowed():
    class Broken(Plain):
        def to(self, device, **options):
            raise TypeError("mine")

    with pytest.raises(TypeError, match="mine") as caught:
        bm.move({"a": [Broken(x=t(1))]}, "meta")
    assert "'a.0'" in notes(caught.value)


@pytest.mark.parametrize("pattern", ["a.left", "**.left", "*.inner.items.0", "a.unknown"])
def test_keep_inside_an_own_to_is_an_error(pattern):
    with pytest.raises(bm.BatchMoveError, match=r"cannot move 'a': a keep pattern points inside"):
        bm.move({"a": InPlace(inner={"items": [t(2)]}, left=t(2))}, "meta", keep=[pattern])


def test_a_wildcard_that_matches_elsewhere_is_no_error():
    batch = {"a": InPlace(inner={"items": [t(2)]}), "b": {"lengths": t(2)}}
    assert bm.move(batch, "meta", keep=["**.lengths", "*.lengths"])["b"]["lengths"].is_cpu


def test_registrations_with_torchs_pytree_and_optree_are_followed():
    class ForTorch(Plain):
        pass

    class ForOptree(Plain):
        pass

    _pytree.register_pytree_node(ForTorch, lambda o: ([o.x], o.y), lambda c, y: ForTorch(x=c[0], y=y))
    optree.register_pytree_node(ForOptree, lambda o: ([o.x], o.y), lambda y, c: ForOptree(x=c[0], y=y), namespace="n")
    for cls in (ForTorch, ForOptree):
        moved = bm.move(cls(x=t(2), y=t(2)), "meta", dtype={"x": torch.float16})
        assert moved.x.is_meta and moved.x.dtype is torch.float16 and moved.y.is_cpu


def test_an_own_to_copies_nothing_that_it_leaves_alone_and_changes_nothing():
    class Noting(Plain):
        def to(self, device):
            self.x, self.notes["device"] = self.x.to(device), device

    batch = Noting(x=t(2), notes={}, config=Plain(names=["a"]))
    moved = bm.move(batch, "meta")
    assert moved.config is batch.config and batch.notes == {} and moved.notes == {"device": torch.device("meta")}


def test_tensors_deeper_in_an_object_array_are_named():
    with pytest.warns(bm.BatchMoveWarning, match="'records'"):
        bm.move({"records": np.array([{"x": t(2)}])}, "meta")


def test_fields_does_not_copy_the_owner_of_a_resource(registry):
    class Owner(Plain):
        def __del__(self):
            released.append(1)

    registry.register(Owner, bm.Fields("x"))
    released, owner = [], Owner(x=t(2))
    with pytest.raises(bm.BatchMoveError, match="Owner has __del__"):
        bm.move(owner, "meta", registry=registry)
    assert released == []
