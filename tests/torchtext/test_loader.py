import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchtext import data

import batchmove as bm
from batchmove._loaders.base import is_filler
from batchmove._spawn import Sealed
from tests.helpers import assert_same, bucket, notes, stream_dataset, text_dataset


def rows(loader):
    return [batch.row.tolist() for batch in loader]


def tokens(example, count, so_far):
    return so_far + len(example.text)


class Pooled(data.Iterator):
    """Shuffles with the global generator, as many copied recipes do."""

    def create_batches(self):
        ordered = sorted(self.data(), key=lambda example: (len(example.text), random.random()))
        self.batches = list(data.batch(ordered, self.batch_size, self.batch_size_fn))
        random.shuffle(self.batches)


ITERATORS = {
    "plain": lambda dataset: data.Iterator(dataset, 4),
    "bucket": bucket,
    "repeating": lambda dataset: bucket(dataset, repeat=True),
    "sorted": lambda dataset: bucket(dataset, train=False),
    "token budget": lambda dataset: bucket(dataset, 14, batch_size_fn=tokens, sort_within_batch=False),
    "subclass": lambda dataset: Pooled(dataset, 4),
}

field_options = st.fixed_dictionaries(
    {},
    optional={
        "init_token": st.just("<s>"),
        "eos_token": st.just("</s>"),
        "fix_length": st.integers(1, 6),
        "dtype": st.sampled_from([torch.int32, torch.float32, torch.bfloat16]),
        "postprocessing": st.just(lambda batch, vocab: [row[::-1] for row in batch]),
        "pad_token": st.none(),
        **dict.fromkeys(["include_lengths", "batch_first", "pad_first", "truncate_first"], st.booleans()),
    },
)


@given(field_options, st.sampled_from([data.Iterator, data.BucketIterator]), st.data())
def test_law_unshuffled_it_gives_what_the_iterator_gives(options, kind, draw):
    if options.get("fix_length", 9) <= 2:
        options = options | {"init_token": None, "eos_token": None}
    dataset = text_dataset(draw.draw(st.sampled_from([1, 7, 230])), **options)
    dataset.examples[0].text.append("unknown")
    flags = {name: draw.draw(st.booleans()) for name in ("sort", "sort_within_batch")}
    size, budget = draw.draw(st.sampled_from([(2, None), (5, None), (20, tokens)]))
    key = draw.draw(st.sampled_from([lambda e: len(e.text), lambda e: (e.label, -len(e.text))]))
    iterator = kind(dataset, size, sort_key=key, batch_size_fn=budget, shuffle=False, **flags)
    loader = bm.TorchtextLoader(iterator, cache=draw.draw(st.booleans()))
    ours = list(loader)
    assert len(ours) == len(loader)
    assert_same(ours, [batch for batch in iterator])  # noqa: C416 - list() would ask for its length


def test_every_field_kind_is_faithful_and_nothing_of_the_users_changes():
    class Doubled(data.Field):
        def numericalize(self, arr, device=None):
            return super().numericalize(arr, device) * 2

    extra = [
        ("chars", data.NestedField(data.Field(tokenize=list), include_lengths=True)),
        ("raw", data.RawField()),
        ("doubled", Doubled()),
        ("ids", data.Field(use_vocab=False, pad_token=0, preprocessing=lambda words: [len(words)] * len(words))),
        ("score", data.Field(sequential=False, use_vocab=False, dtype=torch.float, preprocessing=lambda s: "0.1")),
        ("reversible", data.ReversibleField(tokenize=list)),
        ("unused", None),
    ]
    dataset = text_dataset(9, extra)
    dataset.examples[0].text.append("unknown")
    dataset.examples[0].doubled.append("unknown")
    iterator = data.Iterator(dataset, 4, shuffle=False)

    def state():
        fields = [field for field in dataset.fields.values() if field] + [extra[0][1].nesting_field]
        stoi = [dict(field.vocab.stoi) for field in fields if hasattr(field, "vocab")]
        return dict(vars(iterator)), [dict(vars(field)) for field in fields], stoi, list(dataset.examples)

    before, rng = state(), random.getstate()
    ours = list(bm.TorchtextLoader(iterator))
    assert state() == before and random.getstate() == rng
    assert_same(ours, list(iterator))


def test_batches_pickle_without_the_dataset():
    dataset = text_dataset(5000)
    batch = next(iter(bm.TorchtextLoader(bucket(dataset))))
    assert batch.dataset.fields["text"] is dataset.fields["text"] and len(batch.dataset) == 5000
    pickled = pickle.dumps(batch)
    assert len(pickled) < 4000
    assert_same(bm.split(pickle.loads(pickled), 2), bm.split(batch, 2))
    assert "size 4" in str(pickle.loads(pickled))


def test_the_iterators_device_is_obeyed():
    batch = next(iter(bm.TorchtextLoader(bucket(text_dataset(), device="meta"))))
    assert batch.text[0].is_meta and batch.text[1].is_meta and batch.label.is_meta


@pytest.mark.parametrize("kind", ITERATORS)
@pytest.mark.parametrize("world_size", [1, 2, 3, 7])
def test_every_example_once_in_equal_steps_and_a_new_order_each_epoch(kind, world_size):
    dataset = text_dataset(61)
    ranks = [bm.TorchtextLoader(ITERATORS[kind](dataset), rank=r, world_size=world_size) for r in range(world_size)]
    steps, orders = len(ranks[0]), set()
    for _ in range(6):
        epoch = [rows(loader) for loader in ranks]
        assert [len(batches) for batches in epoch] == [steps] * world_size
        assert sorted(row for batches in epoch for batch in batches for row in batch) == list(range(61))
        orders.add(str(epoch))
    assert len(orders) == (1 if kind == "sorted" else 6)


def test_split_batches_stay_sorted_and_within_the_budget():
    dataset = text_dataset(40, texts=["w " * n for n in [30, *range(1, 12), 30]])
    for rank in range(4):
        for batch in bm.TorchtextLoader(bucket(dataset, 12, batch_size_fn=tokens), rank=rank, world_size=4):
            lengths = batch.text[1].tolist()
            assert lengths == sorted(lengths, reverse=True) and (sum(lengths) <= 12 or lengths == [30])


def test_an_example_that_is_in_the_dataset_twice_comes_twice():
    dataset = text_dataset(5)
    dataset.examples += dataset.examples[:2]
    assert sorted(row for batch in rows(bm.TorchtextLoader(Pooled(dataset, 3))) for row in batch) == [
        0,
        0,
        1,
        1,
        2,
        3,
        4,
    ]


@pytest.mark.parametrize("kind", ["bucket", "subclass"])
def test_the_order_follows_from_the_seed_and_the_epoch_alone(kind):
    def order(epoch, **options):
        random.seed()
        loader = bm.TorchtextLoader(ITERATORS[kind](text_dataset()), **options)
        loader.set_epoch(epoch)
        return rows(loader)

    assert order(3, seed=0) == order(3, seed=0) != order(3, seed=5) != order(4, seed=5)


@pytest.mark.parametrize(("count", "batch_size"), [(2, 4), (7, 1)])
def test_too_few_examples_are_repeated_to_fill_a_step(count, batch_size):
    ranks = [bm.TorchtextLoader(bucket(text_dataset(count), batch_size), rank=r, world_size=3) for r in range(3)]
    epoch = [rows(loader) for loader in ranks]
    assert {len(batches) for batches in epoch} == {len(ranks[0])}
    assert {row for batches in epoch for batch in batches for row in batch} == set(range(count))


@pytest.mark.parametrize("kind", ["bucket", "subclass", "token budget"])
def test_drop_last(kind):
    ranks = [bm.TorchtextLoader(ITERATORS[kind](text_dataset()), rank=r, world_size=2, drop_last=True) for r in (0, 1)]
    for _ in range(3):
        batches = rows(ranks[0]) + rows(ranks[1])
        seen = [row for batch in batches for row in batch]
        assert len(batches) == 2 * len(ranks[0]) and len(seen) == len(set(seen))
        assert kind == "token budget" or [len(batch) for batch in batches] == [4] * 4


def test_shard_false_gives_everything():
    assert sum(map(len, rows(bm.TorchtextLoader(bucket(text_dataset()), shard=False, rank=1, world_size=2)))) == 23


@pytest.mark.parametrize("batch_first", [False, True])
def test_bptt_is_faithful_and_shards_by_stream(batch_first):
    dataset = stream_dataset(batch_first=batch_first, eos_token="</s>")
    iterator = data.BPTTIterator(dataset, 5, 6)
    whole, *ranks = [
        list(bm.TorchtextLoader(iterator, rank=rank, world_size=size)) for rank, size in [(0, 1), (0, 2), (1, 2)]
    ]
    assert dataset.fields["text"].eos_token == "</s>"
    assert_same(whole, list(iterator))
    assert_same([bm.concat(step) for step in zip(*ranks, strict=True)], whole)


def test_bptt_with_fewer_streams_than_ranks_repeats_a_stream_as_a_filler():
    iterator = data.BPTTIterator(stream_dataset(), 2, 25)
    ranks = [bm.TorchtextLoader(iterator, rank=rank, world_size=3) for rank in range(3)]
    first, _, third = map(list, ranks)
    assert_same(first, third)
    assert [is_filler(loader, 1) for loader in ranks] == [False, False, True]


def test_bptt_refuses_several_documents_and_names_a_cure_that_works():
    dataset = stream_dataset(12)
    dataset.examples *= 2
    loader = bm.TorchtextLoader(data.BPTTIterator(dataset, 1, 30))
    with pytest.raises(bm.BatchMoveError, match="only the first example, but its Dataset has 2") as caught:
        list(loader)
    exec(str(caught.value).partition("one: ")[2].rstrip("."), vars(data) | {"dataset": dataset})
    assert [len(batch.text) for batch in loader] == [23]


def test_bptt_says_what_it_does_not_use():
    with pytest.warns(bm.BatchMoveWarning, match="and not 'label', 'row'"):
        list(bm.TorchtextLoader(data.BPTTIterator(text_dataset(texts=["a b c"], include_lengths=False), 1, 2)))
    with pytest.warns(bm.BatchMoveWarning, match="text is unused"):
        assert list(bm.TorchtextLoader(data.BPTTIterator(stream_dataset(4), 4, 2))) == []


def test_bptt_follows_a_subclasss_length():
    iterator = type("Whole", (data.BPTTIterator,), {"__len__": lambda self: 3})(stream_dataset(), 5, 6)
    assert_same(list(bm.TorchtextLoader(iterator)), list(iterator))


def test_empty_examples():
    iterator = bucket(text_dataset(texts=["a", "", "b c", " "]))
    with pytest.warns(bm.BatchMoveWarning, match="'text' is empty in rows 1, 3") as warned:
        loader = bm.TorchtextLoader(iterator, cache=False)
        assert len(rows(loader)[0]) == len(rows(loader)[0]) == 4
    assert len(warned) == 1
    assert rows(bm.TorchtextLoader(iterator, on_empty="skip")) == [[2, 0]]
    with pytest.raises(bm.BatchMoveError, match="'text' is empty in rows 1, 3"):
        next(iter(bm.TorchtextLoader(iterator, on_empty="raise")))


def test_a_missing_vocabulary_is_named():
    dataset = text_dataset()
    del dataset.fields["label"].vocab
    with pytest.raises(bm.BatchMoveError, match=r"'label' has no vocabulary.*build_vocab"):
        len(bm.TorchtextLoader(bucket(dataset)))


def test_an_error_while_building_names_the_examples():
    dataset = text_dataset()
    dataset.examples[17].label = "never seen"
    with pytest.raises(KeyError) as caught:
        list(bm.TorchtextLoader(bucket(dataset)))
    assert "'label'" in notes(caught.value) and "only these fail: row 17" in notes(caught.value)
    assert "never seen" not in notes(caught.value)


def test_a_member_that_cannot_be_pickled_is_named():
    dataset = text_dataset()
    lock = threading.Lock()
    with pytest.raises(bm.BatchMoveError, match=r"'iterator.sort_key.lock' is a lock"):
        pickle.dumps(bm.TorchtextLoader(bucket(dataset, sort_key=lambda example: lock and 0)))
    dataset.fields["text"].guard = lock
    with pytest.raises(bm.BatchMoveError, match=r"'iterator.dataset.fields.text.guard' is a lock"):
        pickle.dumps(bm.TorchtextLoader(bucket(dataset)))


@pytest.mark.parametrize("duplicate", [lambda loader: pickle.loads(pickle.dumps(loader)), copy.deepcopy, copy.copy])
def test_it_can_be_copied_at_any_moment(duplicate):
    iterator = bucket(text_dataset())
    next(iter(iterator))
    loader = bm.TorchtextLoader(iterator)
    assert rows(duplicate(loader)) == rows(loader)
    running = iter(loader)
    next(running)
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict() and rows(twin) == rows(loader)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda d: bm.TorchtextLoader(d), "wraps a torchtext Iterator"),
        (lambda d: bm.TorchtextLoader(type("Mine", (data.Iterator,), {"__iter__": None})(d, 2)), "overrides __iter__"),
        (lambda d: bm.TorchtextLoader(data.Iterator.splits((d, d), batch_size=2)), "splits.*Wrap each"),
        (lambda d: bm.TorchtextLoader(bucket(d.examples)), "over a list.*DatasetLoader"),
        (lambda d: bm.TorchtextLoader(bucket(d), transform="row"), "transform"),
        (lambda d: bm.TorchtextLoader(bucket(d), on_empty="drop"), "on_empty"),
        (lambda d: bm.TorchtextLoader(bucket(d), rank=2, world_size=2), "less than"),
        (lambda d: len(bm.TorchtextLoader(bucket(d), world_size=2)), "both rank and world_size"),
        (lambda d: list(bm.TorchtextLoader(data.Iterator(d, 2, train=False))), "sort_key"),
    ],
)
def test_bad_arguments_are_named(make, cause):
    with pytest.raises(bm.BatchMoveError, match=cause):
        make(text_dataset())


def test_a_launcher_without_a_process_group_is_reported(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(bm.BatchMoveError, match="init_process_group"):
        rows(bm.TorchtextLoader(bucket(text_dataset())))


def test_a_changed_option_of_the_iterator_is_seen():
    loader = bm.TorchtextLoader(bucket(text_dataset(), 30, batch_size_fn=tokens))
    rows(loader)
    loader.iterator.batch_size = 9
    assert max(batch.text[1].sum() for batch in loader) <= 9


def test_sort_key_is_not_called_on_skipped_examples_and_its_error_names_the_row():
    iterator = bucket(text_dataset(texts=["b", "", "c"]), sort_key=lambda example: example.text[0])
    assert rows(bm.TorchtextLoader(iterator, on_empty="skip")) == [[2, 0]]
    with pytest.warns(bm.BatchMoveWarning), pytest.raises(IndexError, match="row 1"):
        rows(bm.TorchtextLoader(iterator))


@pytest.mark.parametrize("kind", ITERATORS)
def test_rows_are_those_of_the_batches(kind):
    loader = bm.TorchtextLoader(ITERATORS[kind](text_dataset()), rank=1, world_size=2)
    assert loader.rows() == rows(loader) and rows(loader) == loader.rows()


def test_a_bptt_loader_has_no_rows():
    with pytest.raises(bm.BatchMoveError, match="no dataset rows"):
        bm.TorchtextLoader(data.BPTTIterator(stream_dataset(), 4, 5)).rows()


def test_a_transform_keeps_the_length_and_the_state():
    plain = bm.TorchtextLoader(bucket(text_dataset()), seed=0)
    loader = bm.TorchtextLoader(plain.iterator, seed=0, transform=lambda batch: batch.row.tolist())
    loader = pickle.loads(pickle.dumps(loader))
    assert len(loader) == len(plain) and next(iter(loader)) == next(iter(plain)).row.tolist()
    assert loader.state_dict() == plain.state_dict() and list(loader) == rows(plain)


@pytest.mark.parametrize("wrap", [bm.TorchtextLoader, bm.IterableLoader, lambda iterator: iterator])
def test_under_a_prefetcher_keep_holds_though_the_iterator_has_a_device(wrap):
    iterator = bucket(text_dataset(), device=torch.device("meta"))
    for batch in bm.Prefetcher(wrap(iterator), "meta", mover=bm.Mover(keep=["text.1"])):
        assert batch.text[0].is_meta and batch.text[1].is_cpu
    assert iterator.device.type == "meta"


def test_the_iterators_options_are_read_and_set_on_the_loader():
    loader = bm.TorchtextLoader(bucket(text_dataset(5), train=False))
    assert (loader.batch_size, loader.sort, len(loader)) == (4, True, 2)
    loader.sort = loader.sort_within_batch = False
    loader.batch_size = 2
    assert len(loader) == 3 and rows(loader) == [[0, 1], [2, 3], [4]] == rows(loader.iterator)
    loader.dataset = text_dataset(3)
    loader.note = "mine"
    twin = pickle.loads(pickle.dumps(loader))
    assert rows(twin) == [[0, 1], [2]] and twin.note == "mine" and not hasattr(loader.iterator, "note")


@pytest.mark.parametrize("name", ["iterations", "epoch", "init_epoch", "create_batches", "batches", "random_shuffler"])
def test_what_belongs_to_the_iterators_own_loop_is_refused_with_a_cure(name):
    loader = bm.TorchtextLoader(bucket(text_dataset()))
    with pytest.raises(AttributeError, match=r"set_epoch|state_dict"):
        getattr(loader, name)
    with pytest.raises(AttributeError, match=r"set_epoch|state_dict"):
        setattr(loader, name, 0)


def test_options_that_cannot_be_obeyed_are_refused():
    loader = bm.TorchtextLoader(bucket(text_dataset()))
    with pytest.raises(bm.BatchMoveError, match="epochs always end"):
        loader.repeat = True
    with pytest.raises(bm.BatchMoveError, match="wraps a torchtext Iterator"):
        loader.iterator = []
    loader.batch_size = 0
    with pytest.raises(bm.BatchMoveError, match="batch_size must be"):
        len(loader)


@pytest.mark.parametrize(
    "name", ["a.b", "two words", "0", "_x", "é", "dataset", "fields", "batch_size", "input_fields"]
)
@pytest.mark.parametrize("cache", [True, False])
def test_every_field_name_is_built_moved_and_pickled(name, cache):
    iterator = data.Iterator(text_dataset(5, [(name, data.Field())]), 3, shuffle=False)
    for ours, theirs in zip(iter(bm.TorchtextLoader(iterator, cache=cache)), iter(iterator), strict=True):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))
        assert getattr(bm.move(ours, "meta"), name).is_meta and getattr(bm.move(theirs, "meta"), name).is_meta
        sent = pickle.loads(pickle.dumps(Sealed(theirs, "the batch")))
        assert torch.equal(getattr(sent, name), getattr(theirs, name))


def test_a_subclass_that_counts_its_epochs_is_refused_and_one_that_only_notes_a_number_is_not():
    class Counting(data.Iterator):
        done = 0

        def create_batches(self):
            self.done += self.step
            self.total = len(self.dataset)
            super().create_batches()

    iterator = Counting(text_dataset(), 4)
    iterator.step = 0
    assert len(rows(bm.TorchtextLoader(iterator))) == 6
    iterator.step = 1
    with pytest.raises(bm.BatchMoveError, match="carries its attribute 'done'"):
        rows(bm.TorchtextLoader(iterator))


def test_a_noisy_sort_key_is_the_same_on_every_rank_and_new_in_every_epoch():
    iterator = bucket(text_dataset(), train=False, sort_key=lambda example: random.random())
    ranks = [bm.TorchtextLoader(iterator, rank=rank, world_size=2) for rank in (0, 1)]
    epochs = [rows(ranks[0]) + rows(ranks[1]) for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert [sorted(row for batch in epoch for row in batch) for epoch in epochs] == [list(range(23))] * 2


def test_a_users_own_shuffler_decides_the_order():
    iterator = data.Iterator(text_dataset(), 4)
    backwards = {"__call__": lambda self, numbers: list(numbers)[::-1]}
    iterator.random_shuffler = type("Backwards", (data.utils.RandomShuffler,), backwards)()
    assert rows(bm.TorchtextLoader(iterator)) == rows(iterator)


def test_a_subclass_that_makes_examples_of_its_own_is_refused():
    copying = {"data": lambda self: list(map(copy.copy, self.dataset))}
    with pytest.raises(bm.BatchMoveError, match="Copying makes examples that are not in its Dataset"):
        rows(bm.TorchtextLoader(type("Copying", (data.Iterator,), copying)(text_dataset(), 4)))


@pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int32])
@pytest.mark.parametrize("array", [np.array([0.1, 1e9 + 0.5]), np.array([[3], [2**30 + 1]]), np.array([True])])
def test_arrays_of_features_are_converted_as_torchtext_converts_them(dtype, array):
    field = data.Field(sequential=False, use_vocab=False, dtype=dtype, preprocessing=lambda text: array)
    iterator = data.Iterator(text_dataset(5, [("features", field)]), 3, shuffle=False)
    try:
        expected = list(iterator)
    except TypeError:
        with pytest.raises(TypeError):
            list(bm.TorchtextLoader(iterator))
    else:
        assert_same(list(bm.TorchtextLoader(iterator)), expected)
