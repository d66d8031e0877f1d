import collections
import types

import pytest
import torch

import batchmove as bm
from tests.helpers import Pair, t


class Named(collections.OrderedDict):
    def __init__(self, name, **items):
        super().__init__(**items)
        self.name, self.extra = name, t(5)


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read only")

    update = __setitem__


class Stored(collections.abc.Mapping):
    def __init__(self, name, items):
        self._name, self._items = name, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize(
    "make",
    [
        lambda items: Named("train", **items),
        lambda items: OwnDict(**items),
        lambda items: Mirrored(**items),
        lambda items: Stored("train", items),
        ReadOnly,
        collections.UserDict,
        types.MappingProxyType,
        lambda items: collections.defaultdict(lambda: 0, items),
    ],
)
def test_a_mapping_keeps_its_type_and_takes_rules_by_key(make):
    batch = make({"x": t(2), "lengths": t(2)})
    moved = bm.move(batch, "meta", keep=["lengths"])
    assert type(moved) is type(batch) and list(moved) == ["x", "lengths"]
    assert moved["x"].is_meta and moved["lengths"] is batch["lengths"] and batch["x"].is_cpu
    assert getattr(moved, "x", moved["x"]) is moved["x"]


def test_a_containers_attributes_move_too():
    moved = bm.move(Named("train", x=t(2), extra=t(3)), "meta")
    assert moved.name == "train" and moved.extra.is_meta
    assert (moved.extra.shape, moved["extra"].shape) == ((5,), (3,))


def test_a_dict_that_is_its_own_namespace_stays_so():
    moved = bm.move(OwnDict(x=t(2)), "meta")
    moved.y = 1
    assert moved["y"] == 1


def test_chain_map_and_counter():
    chain, counter = bm.move((collections.ChainMap({"x": t(1)}, {"x": t(2)}), collections.Counter(x=t(1))), "meta")
    assert [part["x"].is_meta for part in chain.maps] == [True, True]
    assert type(counter) is collections.Counter and counter["x"].is_meta


def test_constructors_do_not_run_again():
    class Span(tuple):
        def __new__(cls, start, stop):
            self = super().__new__(cls, (start + 1, stop))
            self.note = "kept"
            return self

    class Window(collections.deque):
        def __init__(self, first):
            super().__init__([first], maxlen=3)

    class Checked(Pair):
        def __new__(cls, x):
            return super().__new__(cls, x, None)

    span, window, checked = bm.move((Span(0, t(2)), Window(t(2)), Checked(t(2))), "meta")
    assert (span[0], span.note, window.maxlen, checked.y) == (1, "kept", 3, None)
    assert span[1].is_meta and window[0].is_meta and checked.x.is_meta
    assert [type(part) for part in (span, window, checked)] == [Span, Window, Checked]


def test_torchs_own_tuples():
    best, size = bm.move((t(2, 3).max(1), torch.Size([2, 3])), "meta", keep=["0.indices"])
    assert type(best) is torch.return_types.max and best.values.is_meta and best.indices.is_cpu
    assert type(size) is torch.Size


def test_frozenset_and_user_list():
    frozen, listed = bm.move((frozenset([t(2), "a"]), collections.UserList([t(2)])), "meta")
    assert {getattr(item, "is_meta", item) for item in frozen} == {True, "a"}
    assert type(listed) is collections.UserList and listed[0].is_meta


def test_a_view_of_a_dict_cannot_be_rebuilt_and_says_so():
    with pytest.warns(bm.BatchMoveWarning, match="'views'.*dict_values"):
        bm.move({"views": {"x": t(2)}.values()}, "meta")


def test_a_mapping_that_computes_its_tensors_says_so():
    class Lazy(Stored):
        def __getitem__(self, key):
            return torch.tensor(self._items[key])

    with pytest.warns(bm.BatchMoveWarning, match="'lazy'.*not stored"):
        bm.move({"lazy": Lazy("a", {"x": [1]})}, "meta")


def test_a_chain_map_takes_rules_by_key():
    moved = bm.move(collections.ChainMap({"a": t(1)}, {"b": t(2)}), "meta", keep=["b"])
    assert moved["a"].is_meta and moved["b"].is_cpu
