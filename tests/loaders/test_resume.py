import json

import pytest

import batchmove as bm
from tests.helpers import ROOT, bucket, text_dataset
from tests.loaders.resumable import LOADERS, check_resume, identify


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}], ids=["alone", "rank 1 of 2"])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_resume_is_exact(kind, ranks, sets_epoch, tmp_path):
    check_resume(lambda: LOADERS[kind](**ranks), tmp_path, sets_epoch)


@pytest.mark.parametrize("kind", LOADERS)
def test_resume_after_a_whole_epoch_and_before_any(kind):
    stopped, resumed = LOADERS[kind](), LOADERS[kind]()
    for _ in range(3):
        resumed.load_state_dict(stopped.state_dict())
        assert resumed.state_dict() == stopped.state_dict()
        assert list(map(identify, resumed)) == list(map(identify, stopped))


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("sizes", [(2, 1), (1, 3), (2, 3, 1)])
@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_on_another_world_size_nothing_is_lost_or_repeated(kind, sizes):
    options = {"uneven": "allow"} if isinstance(LOADERS[kind](), bm.IterableLoader) else {}
    state, seen = None, []
    for stretch, size in enumerate(sizes, 1):
        ranks = [LOADERS[kind](rank=rank, world_size=size, **options) for rank in range(size)]
        for loader in ranks:
            if state:
                loader.load_state_dict(state)
            batches = iter(loader)
            seen += [
                row for batch in (batches if stretch == len(sizes) else [next(batches)]) for row in identify(batch)
            ]
        state = ranks[0].state_dict()
    assert sorted(seen) == sorted(row for batch in LOADERS[kind]() for row in identify(batch))


def started_state():
    loader = LOADERS["bucket"]()
    next(iter(loader))
    return loader.state_dict()


def changed_text():
    dataset = text_dataset()
    dataset.examples[3].text.reverse()
    dataset.examples[3].text.append("w1")
    return bm.TorchtextLoader(bucket(dataset))


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (changed_text, {}, "the data of 'text'"),
        (lambda: bm.TorchtextLoader(bucket(text_dataset(24))), {}, r"number of examples \(23 there, 24 here\)"),
        (lambda: bm.TorchtextLoader(bucket(text_dataset(eos_token="."))), {}, "the vocabulary of 'text'"),
        (lambda: bm.TorchtextLoader(bucket(text_dataset(), 5)), {}, "batch_size"),
        (LOADERS["stream"], {}, "from a 'TorchtextLoader'"),
        (LOADERS["bucket"], {"version": 3}, "Upgrade"),
        (LOADERS["bucket"], {"position": {"epoch": 1}}, "damaged"),
        (LOADERS["bucket"], {"format": None}, "not saved by batchmove"),
    ],
)
def test_a_state_from_elsewhere_is_refused_by_name(make, change, cause):
    loader = make()
    before = loader.state_dict()
    with pytest.raises(bm.BatchMoveError, match=cause):
        loader.load_state_dict(started_state() | change)
    assert loader.state_dict() == before


def test_the_saved_seed_is_the_one_that_goes_on():
    loader = bm.TorchtextLoader(bucket(text_dataset()), seed=9)
    loader.load_state_dict(started_state())
    assert list(map(identify, loader)) == list(map(identify, LOADERS["bucket"]()))[1:]


@pytest.mark.parametrize("kind", LOADERS)
def test_version_1_states_still_resume(kind):
    name = "dataset-loader-states-v1.json" if kind.startswith("dataset") else "loader-states-v1.json"
    saved = json.loads((ROOT / "tests/fixtures" / name).read_text())[kind]
    loader = LOADERS[kind]()
    loader.load_state_dict(saved["state"])
    assert list(map(identify, loader)) == saved["rest"]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(
    "change",
    [
        {"earlier": [[0, 1]]},
        {"earlier": [[2, -1]]},
        {"earlier": [[2]]},
        {"lag": float("inf")},
        {"label": "1"},
        {"step": -1},
        {"epoch": 0.5},
        {"world_size": 0},
        {"finished": "no"},
    ],
    ids=str,
)
def test_an_impossible_position_is_refused_when_it_is_loaded(kind, change):
    state = LOADERS[kind]().state_dict()
    state["position"] |= change
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        LOADERS[kind]().load_state_dict(state)


@pytest.mark.parametrize("kind", [kind for kind in LOADERS if kind != "stream"])
@pytest.mark.parametrize("change", [{"step": 99}, {"earlier": [[2, 99]]}], ids=str)
def test_a_position_past_the_end_of_the_epoch_is_refused(kind, change):
    state = LOADERS[kind]().state_dict()
    state["position"] |= change
    with pytest.raises(bm.BatchMoveError, match="damaged"):
        LOADERS[kind]().load_state_dict(state)
