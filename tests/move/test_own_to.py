"""The copy that a class's own `.to` works on: exact, bounded, and never the caller's object."""

import collections
import contextlib
import copy
import datetime
import gc
import types
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

import batchmove as bm
from tests.helpers import Pair, Plain, Rows, t


class Slotted:
    __slots__ = ("links",)


def sentences(count, follows=False):
    """A corpus whose samples point at their neighbours. Each call has a new class, which has learnt nothing."""

    class Sentence:
        calls = 0

        def __init__(self, previous):
            self.tokens = [Plain(sentence=self, vectors={"word": t(2)}) for _ in range(2)]
            self.previous, self.next = previous, None
            if previous is not None:
                previous.next = self

        def to(self, device):
            Sentence.calls += 1
            sentence = self
            while sentence is not None:
                for token in sentence.tokens:
                    token.vectors["word"] = token.vectors["word"].to(device)
                sentence = sentence.next if follows else None

    corpus = [Sentence(None)]
    while len(corpus) < count:
        corpus.append(Sentence(corpus[-1]))
    return corpus


def chain(sentence):
    while sentence is not None:
        yield sentence
        sentence = sentence.next


def devices(corpus):
    return {token.vectors["word"].device.type for sentence in corpus for token in sentence.tokens}


def test_a_to_sees_state_that_a_pytree_registration_omits():
    class Jagged:
        def __init__(self, values, total=None):
            self.values, self.total = values, total

        def to(self, device):
            return Jagged(self.values.to(device), self.total)

    _pytree.register_pytree_node(Jagged, lambda j: ([j.values], None), lambda parts, _: Jagged(*parts))
    assert bm.move(Jagged(t(3), total=3), "meta").total == 3


def test_a_linked_sample_moves_without_a_copy_of_its_corpus():
    corpus = sentences(2000)
    (moved,) = bm.move([corpus[1000]], "meta")
    assert devices([moved]) == {"meta"} and devices(corpus) == {"cpu"} and type(moved).calls == 1
    assert all(token.sentence is moved for token in moved.tokens)
    after = list(chain(moved))
    assert len(after) == 1000 and after[50:] == corpus[1050:]


def test_a_sample_that_holds_the_list_of_all_samples_shares_it():
    corpus = sentences(2000)
    corpus[0].corpus = corpus
    assert bm.move(corpus[0], "meta").corpus is corpus


def test_a_to_that_does_follow_the_links_moves_all_and_changes_nothing():
    corpus = sentences(2000, follows=True)
    moved = bm.move(corpus[0], "meta")
    assert devices(chain(moved)) == {"meta"} and len(list(chain(moved))) == 2000 and devices(corpus) == {"cpu"}
    calls = type(moved).calls
    bm.move(corpus[0], "meta")
    assert type(moved).calls == calls + 1  # the size of the copy is learnt once


def test_linked_samples_are_cast_without_a_walk_through_their_corpus():
    corpus = sentences(2000)
    batch = [corpus[700], corpus[701], corpus[1500]]
    for cast in (bm.move(batch, "cpu", dtype=torch.float16), bm.pin(batch, dtype=torch.float16)):
        assert {token.vectors["word"].dtype for sentence in cast for token in sentence.tokens} == {torch.float16}


def hiding_errors(parts, device):
    for part in parts:
        with contextlib.suppress(BaseException):
            part.x = part.x.to(device)
    return parts


def by_class(parts, device):
    return [Plain(x=part.x.to(device)) if isinstance(part, Plain) else part for part in parts]


def by_deep_copy(parts, device):
    return hiding_errors(copy.deepcopy(parts), device)


@pytest.mark.parametrize("move_parts", [hiding_errors, by_class, by_deep_copy, bm.move])
@pytest.mark.parametrize("count", [100, 1500])
def test_however_a_to_reaches_its_many_parts_they_all_move(move_parts, count):
    class Many(Plain):
        def to(self, device):
            self.parts = move_parts(self.parts, device)

    batch = Many(parts=[Plain(x=t(1)) for _ in range(count)])
    assert [part.x.is_meta for part in bm.move(batch, "meta").parts] == [True] * count
    assert all(part.x.is_cpu for part in batch.parts)


def test_a_long_list_that_goes_straight_to_torch():
    class Table(Plain):
        def to(self, device):
            return Table(rows=torch.tensor(self.rows, device=device))

    assert bm.move(Table(rows=[[1, 2]] * 1500), "meta").rows.shape == (1500, 2)


def test_a_closure_that_keeps_the_copy_can_still_read_all_of_it():
    class Keeps(Plain):
        def to(self, device):
            return Keeps(x=self.x.to(device), last=lambda: self.others[-1].number)

    assert bm.move(Keeps(x=t(1), others=[Plain(number=n) for n in range(100)]), "meta").last() == 99


def test_an_error_in_the_to_of_a_linked_sample_is_raised_at_once():
    corpus = sentences(500)
    corpus[0].tokens[0].vectors = {}
    with pytest.raises(KeyError):
        bm.move(corpus[0], "meta")
    assert type(corpus[0]).calls == 1


def test_bound_methods_weak_references_and_keys_follow_the_copy():
    class Wired(Plain):
        def _move(self, device):
            self.x = self.x.to(device)

        def to(self, device):
            self.mover(device)
            self.key.y = self.labels[self.key].to(device)

    key = Plain(y=None)
    batch = Wired(x=t(1), key=key, labels={key: t(1)})
    batch.mover, batch.store = batch._move, Plain(parent=weakref.ref(batch))
    moved = bm.move(batch, "meta")
    assert batch.x.is_cpu and key.y is None
    del batch
    gc.collect()
    assert moved.x.is_meta and moved.key.y.is_meta and moved.key in moved.labels and moved.store.parent() is moved


def test_an_object_with_state_in_c_keeps_it():
    class Dated(datetime.date):
        def to(self, device):
            self.x = self.x.to(device)

    batch = Dated(2020, 1, 2)
    batch.x = t(1)
    moved = bm.move(batch, "meta")
    assert moved.day == 2 and moved.x.is_meta and batch.x.is_cpu


@pytest.mark.parametrize("wrap", [list, tuple, lambda parts: Pair(*parts), collections.deque])
def test_a_new_object_gets_the_callers_own_untouched_parts(wrap):
    class Pure(Plain):
        def to(self, device):
            return Pure(x=self.x.to(device), names=self.names, rest=wrap([self.config, self.nested]))

    batch = Pure(x=t(1), names=["a"], config=Plain(), nested={"a": [1]})
    moved = bm.move(batch, "meta")
    assert moved.names is batch.names and moved.rest[0] is batch.config and moved.rest[1] is batch.nested


def test_if_nothing_moves_the_object_itself_comes_back():
    class Pure(Plain):
        def to(self, device):
            return Pure(x=self.x.to(device), names=self.names)

    for batch in (Pure(x=t(1), names=["a"]), sentences(100)[50]):
        assert bm.move(batch, "cpu") is batch


KINDS = [list, Rows, collections.deque, dict, collections.OrderedDict, Plain, types.SimpleNamespace, Slotted]


def links(node):
    if isinstance(node, Slotted):
        return list(node.links)
    return list(node if isinstance(node, list | collections.deque) else stored(node).values())


def stored(node):
    return node if isinstance(node, dict) else vars(node)


def set_links(node, parts):
    if isinstance(node, Slotted):
        node.links = tuple(parts)
    elif isinstance(node, list | collections.deque):
        node.clear()
        node.extend(parts)
    else:
        stored(node).update({f"link{number}": part for number, part in enumerate(parts)})


def reachable(root):
    nodes = [root]
    for node in nodes:
        nodes += [
            p for p in {id(p): p for p in links(node)}.values() if type(p) in KINDS and all(p is not n for n in nodes)
        ]
    return nodes


def outline(root):
    """The graph, with a number in place of each node."""
    numbers = {id(node): number for number, node in enumerate(reachable(root))}
    return [(type(n), [numbers.get(id(p), getattr(p, "device", p)) for p in links(n)]) for n in reachable(root)]


@given(st.data())
def test_law_an_in_place_to_does_on_the_copy_what_it_would_on_the_original(data):
    nodes = [kind() for kind in data.draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=6))]
    pool = [*nodes, t(1), "text"]
    for node in nodes:
        set_links(node, [pool[i] for i in data.draw(st.lists(st.integers(0, len(pool) - 1), max_size=4))])
    chosen = data.draw(st.sets(st.integers(0, 5)))

    class Owner(Plain):
        def to(self, device):
            for number, node in enumerate(reachable(self.root)):
                if number in chosen:
                    set_links(node, [p.to(device) if torch.is_tensor(p) else p for p in links(node)])

    batch, before = Owner(root=nodes[0]), outline(nodes[0])
    moved = bm.move(batch, "meta")
    assert outline(batch.root) == before
    result = outline(moved.root)
    batch.to("meta")
    assert result == outline(batch.root)
