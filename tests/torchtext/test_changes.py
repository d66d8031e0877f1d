"""A script changes its examples, Fields and vocabularies in place, and TorchtextLoader gives what torchtext gives."""

import collections
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchtext import data, datasets

import batchmove as bm
from tests.helpers import assert_same, bucket, stream_dataset, text_dataset


def make_script(kind="bucket", count=11):
    """An iterator over every kind of Field, and the names by which a script would change it."""
    numbers = {"use_vocab": False, "dtype": torch.float}
    extra = [
        ("ids", data.Field(use_vocab=False, pad_token=0, preprocessing=lambda words: [len(words)] * len(words))),
        ("vector", data.Field(sequential=False, preprocessing=lambda text: [len(text), 0.5], **numbers)),
        ("array", data.Field(sequential=False, preprocessing=lambda text: np.float32([len(text)]), **numbers)),
        ("chars", data.NestedField(data.Field(tokenize=list))),
        ("raw", data.RawField()),
    ]
    dataset = text_dataset(count, extra)
    for example in dataset:
        example.difficulty = example.row % 4
    script = types.SimpleNamespace(dataset=dataset, examples=dataset.examples, cost=1, **dataset.fields)
    script.iterator = {
        "plain": lambda: data.Iterator(dataset, 3, shuffle=False),
        "bucket": lambda: bucket(dataset, 3, shuffle=False),
        "sorted": lambda: bucket(dataset, 3, train=False, sort_key=lambda e: (e.label, -len(e.text))),
        "by difficulty": lambda: bucket(dataset, 3, train=False, sort_key=lambda e: e.difficulty),
        "by the words": lambda: bucket(dataset, 3, train=False, sort_key=lambda e: e.text),
        "by a closure": lambda: bucket(dataset, 3, train=False, sort_key=lambda e: len(e.text) % (script.cost + 1)),
        "budget": lambda: bucket(dataset, 6, shuffle=False, batch_size_fn=lambda e, count, _: count * script.cost),
    }[kind]()
    return script


KINDS = ["plain", "bucket", "sorted", "by difficulty", "by the words", "by a closure", "budget"]
TO_FIELDS = [
    "text.fix_length = 4",
    "text.fix_length = None",
    "text.batch_first = not text.batch_first",
    "text.include_lengths = not text.include_lengths",
    "text.pad_first = not text.pad_first",
    "text.truncate_first, text.fix_length = True, 3",
    "text.init_token = 'w1'",
    "text.eos_token = 'w2'",
    "text.pad_token = '<unk>'",
    "text.dtype = torch.int32",
    "text.is_target = not text.is_target",
    "text.postprocessing = lambda batch, vocab: [row[::-1] for row in batch]",
    "text.postprocessing = None",
    "text.process = lambda batch, device: len(batch)",
    "text.build_vocab(dataset, max_size=3)",
    "text.vocab = type(text.vocab)(collections.Counter(['w5', 'w1']))",
    "text.vocab.stoi = collections.defaultdict(lambda: 1, w3=2)",
    "text.vocab.stoi.pop('w0', None)",
    "text.vocab.stoi['looked up']",
    "label.vocab.stoi = {'l0': 2, 'l1': 0, 'l2': 1}",
    "row.dtype = torch.float",
    "ids.pad_token = -1",
    "chars.nesting_field.fix_length = 1",
    "raw.postprocessing = tuple",
    "dataset.fields['label'] = None",
    "dataset.fields['difficulty'] = data.Field(sequential=False, use_vocab=False)",
    "iterator.device = torch.device('cpu')",
]
TO_ALL_EXAMPLES = [
    "for e in examples: e.label = 'l1'",
    "for e in examples: e.text[0] = 'w7'",
    "for e in examples: e.text.append('w2')",
    "for e in examples: e.text = ['w3', *e.text]",
    "for e in examples: e.vector[1] += 1",
    "for e in examples: e.array += 1",
    "for e in examples: e.chars[0].append('w')",
]
BETWEEN_EPOCHS = [
    "examples[4].label = 'l0'",
    "examples[5].text[-1] = 'w9'",
    "examples[3].text.reverse()",
    "del examples[1].text[1:]",
    "examples[2].text = [*examples[2].text, 'unknown']",
    "examples[2].ids = tuple(examples[2].ids[:1])",
    "examples[3].ids = torch.tensor([1, 2])",
    "examples[6].vector = np.array([1.0, 2.0])",
    "examples[0].row += 0.5",
    "examples[0].raw = None",
    "examples[3].__dict__ = vars(examples[4]) | {'text': ['w1']}",
    "examples[0] = examples[3]",
    "examples[1], examples[2] = examples[2], examples[1]",
    "examples.reverse()",
    "examples.append(examples[1])",
    "examples.pop()",
    "dataset.examples = examples = examples[1:] + examples[:1]",
    "for e in examples: e.difficulty = -e.difficulty",
    "text.vocab.stoi['w1'] = 0",
    "text.vocab.stoi['unknown'] = 3",
    "text.vocab.stoi['w2'], text.vocab.stoi['w3'] = text.vocab.stoi['w3'], text.vocab.stoi['w2']",
    "label.vocab.stoi['l0'] = 5",
    "cost = 3 - cost",
    "dataset.fields = dict(reversed(dataset.fields.items()))",
    "iterator.batch_size += 1",
    "iterator.sort_within_batch = not iterator.sort_within_batch; iterator.sort_key = lambda e: -len(e.text)",
    "iterator.sort_key = lambda e: e.row % 3",
    "iterator.batch_size_fn = lambda e, count, so_far: so_far + 2",
    "iterator.dataset = data.Dataset(examples[2:], dataset.fields)",
]
pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list of numpy")


def apply(change, *scripts):
    for script in scripts:
        exec(change, {"collections": collections, "data": data, "np": np, "torch": torch}, vars(script))


def epoch(batches):
    return list(iter(batches))  # `list` would ask torchtext for a length, which it may not have


def assert_follows(kind, changes, cache=True):
    ours, theirs = make_script(kind), make_script(kind)
    loader = bm.TorchtextLoader(ours.iterator, cache=cache)
    for change in ["pass", *changes]:
        apply(change, ours, theirs)
        expected = epoch(theirs.iterator)
        assert len(loader) == len(expected), change
        assert_same(epoch(loader), expected, (change,))


@pytest.mark.parametrize("kind", KINDS)
def test_each_change_between_epochs_is_seen(kind):
    for change in TO_FIELDS + TO_ALL_EXAMPLES + BETWEEN_EPOCHS:
        assert_follows(kind, [change])


@given(
    st.sampled_from(KINDS),
    st.lists(st.sampled_from(TO_FIELDS + TO_ALL_EXAMPLES + BETWEEN_EPOCHS), min_size=2, max_size=4),
    st.booleans(),
)
def test_law_any_series_of_changes_is_seen(kind, changes, cache):
    assert_follows(kind, changes, cache)


@pytest.mark.parametrize("cache", [True, False])
def test_a_change_in_mid_epoch_is_seen_in_the_next_batch(cache):
    to_one_example = [] if cache else ["examples[7].label = 'l0'", "text.vocab.stoi['w1'] = 0"]
    for change in TO_FIELDS + TO_ALL_EXAMPLES + to_one_example:
        ours, theirs = make_script("plain"), make_script("plain")
        epoch(loader := bm.TorchtextLoader(ours.iterator, cache=cache))
        for step, pair in enumerate(zip(loader, theirs.iterator, strict=True)):
            assert_same(*pair, (change,))
            if step == 1:
                apply(change, ours, theirs)
        assert_same(epoch(loader), epoch(theirs.iterator), (change,))


def test_a_script_that_edits_single_examples_as_it_goes_is_followed_in_every_epoch():
    ours, theirs = make_script("plain", 40), make_script("plain", 40)
    next(iter(loader := bm.TorchtextLoader(ours.iterator)))
    for number in range(3):
        for step, pair in enumerate(zip(loader, theirs.iterator, strict=True)):
            assert_same(*pair)
            apply(f"e = examples[{step + 4}]; e.label = 'l{number}'; e.text[0] = 'w{number + 1}'", ours, theirs)


def test_a_change_on_every_step_loses_no_batch():
    ours, theirs = make_script("bucket", 200), make_script("bucket", 200)
    for step, pair in enumerate(zip(bm.TorchtextLoader(ours.iterator), theirs.iterator, strict=True)):
        assert_same(*pair)
        apply(f"text.note = {step // 3}", ours, theirs)


def test_one_changed_example_among_many_is_seen():
    iterator = bucket(text_dataset(1100), 2, shuffle=False)
    loader = bm.TorchtextLoader(iterator)
    for row in (0, 255, 256, 1099):
        iterator.dataset[row].text[0] = "w4"
        assert_same(epoch(loader), epoch(iterator))


def test_another_index_for_unknown_words_is_seen():
    dataset = text_dataset(texts=["a"])
    dataset[0].text = ["unknown"]
    loader = bm.TorchtextLoader(bucket(dataset))
    assert next(iter(loader)).text[0].item() == 0
    dataset.fields["text"].vocab.unk_index = 2
    assert next(iter(loader)).text[0].item() == 2


def test_nothing_is_encoded_twice_while_nothing_changes():
    class Word(str):
        looked_up = 0

        def __hash__(self):
            Word.looked_up += 1
            return super().__hash__()

    dataset = text_dataset()
    dataset[0].text = [Word("w1")]
    loader = bm.TorchtextLoader(bucket(dataset))
    for _ in range(3):
        epoch(loader)
        dataset.fields["text"].vocab.stoi[f"looked up {_}"]
        dataset[1].label = f"l{_}"
    assert Word.looked_up == 1


def test_a_field_that_keeps_count_is_the_users_own():
    class Annealed(data.RawField):
        calls = 0

        def process(self, batch, device):
            self.calls += 1
            return self.calls

    loader = bm.TorchtextLoader(bucket(text_dataset(8, [("step", Annealed())])))
    assert [batch.step for _ in range(2) for batch in loader] == [1, 2, 3, 4]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("method", ["__getitem__", "__iter__"])
def test_a_dataset_that_makes_its_examples_is_read_as_torchtext_reads_it(method, shuffle):
    def made(example):
        return data.Example.fromlist([["w1"] * length, "l0", example.row], list(dataset.fields.items()))

    overrides = {
        "__getitem__": lambda self, row: made(self.examples[row]),
        "__iter__": lambda self: map(made, self.examples),
    }
    dataset = text_dataset(4)
    dataset.__class__ = type("Augmented", (data.Dataset,), {method: overrides[method]})
    iterator = data.Iterator(dataset, 4, shuffle=shuffle)
    loader = bm.TorchtextLoader(iterator)
    for length in (1, 2):  # noqa: B007 - `made` reads it
        ours, theirs = (sorted(next(iter(batches)).text[1].tolist()) for batches in (loader, iterator))
        assert ours == theirs


def test_the_key_of_torchtexts_translation_datasets_follows_a_change():
    dataset = text_dataset(20, [("src", data.Field()), ("trg", data.Field())])
    iterator = data.Iterator(dataset, 4, train=False, sort_key=datasets.TranslationDataset.sort_key)
    loader = bm.TorchtextLoader(iterator)
    for example in dataset.examples[:3]:
        assert_same(epoch(loader), epoch(iterator))
        example.trg += ["w1"] * 9


def test_a_shuffled_token_budget_follows_a_change_in_its_function():
    script = make_script("budget", 60)
    script.iterator.shuffle = True
    loader = bm.TorchtextLoader(script.iterator)
    for script.cost in (1, 3, 2):
        assert [len(batch) for batch in loader] == [6 // script.cost] * len(loader) and len(loader) == 10 * script.cost


@pytest.mark.parametrize(
    "change",
    [
        "dataset[0].text.reverse()",
        "del dataset[0].text[40:]",
        "text.vocab.stoi['w1'] = 0",
        "text.batch_first = True",
        "iterator.bptt_len = 4",
        "iterator.batch_size = 3",
    ],
)
def test_bptt_sees_a_change(change):
    dataset = stream_dataset()
    iterator = data.BPTTIterator(dataset, 5, 6)
    epoch(loader := bm.TorchtextLoader(iterator))
    exec(change, {"dataset": dataset, "iterator": iterator, **dataset.fields})
    assert len(loader) == len(iterator)
    assert_same(epoch(loader), epoch(iterator))


def test_rows_are_those_of_the_last_epoch_until_another_is_chosen():
    script = make_script("by difficulty")
    loader = bm.TorchtextLoader(script.iterator)
    seen = [batch.row.tolist() for batch in loader]
    apply("for e in examples: e.difficulty = -e.difficulty", script)
    len(loader), loader.state_dict()
    assert loader.rows() == seen
    loader.set_epoch(1)
    assert loader.rows() == [batch.row.tolist() for batch in script.iterator] != seen


@pytest.mark.parametrize(
    ("change", "difference"),
    [("examples[4].label = 'l0'", "data of 'label'"), ("examples[4].difficulty = 9", "other examples together")],
)
def test_a_state_fits_only_data_with_the_same_changes(change, difference):
    saving, same, _ = scripts = [make_script("by difficulty") for _ in range(3)]
    loaders = [bm.TorchtextLoader(script.iterator, seed=0) for script in scripts]
    for loader in loaders:
        epoch(loader), loader.state_dict()
    apply(change, saving, same)
    next(batches := iter(loaders[0]))
    state = loaders[0].state_dict()
    loaders[1].load_state_dict(state)
    assert_same(epoch(loaders[1]), list(batches))
    with pytest.raises(bm.BatchMoveError, match=difference):
        loaders[2].load_state_dict(state)
