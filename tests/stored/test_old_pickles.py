"""What earlier releases stored must load, and work as a new object of the same making does."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from tests.helpers import ROOT, Frozen, Plain, assert_same, run, t
from tests.loaders.resumable import identify
from tests.stored import objects

STORED = ROOT / "tests/fixtures/pickles-v1"


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    def load(name):
        old = pickle.loads((STORED / f"{name}.pkl").read_bytes())
        return old if request.param == "as stored" else pickle.loads(pickle.dumps(old))

    return load


def test_they_load_in_a_process_that_has_not_imported_batchmove():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    assert "Mover(registry=" in run("-c", script, STORED / "mover-default-registry.pkl")


@pytest.mark.parametrize("name", objects.LOADERS)
def test_a_loader_goes_on_where_it_was(load, name):
    old, new = load(name), objects.LOADERS[name]()
    assert type(old) is type(new)
    for _ in range(2):
        assert_same(list(old), list(new))


def test_a_mover_keeps_its_rules_and_registry(load):
    mover = load("mover")
    moved = mover({"x": t(2), "lengths": t(2), "plain": Plain(x=t(3, 2), n=t(2)), "frozen": Frozen(t(2))}, "meta")
    assert moved["x"].dtype is torch.float16 and moved["lengths"].is_cpu
    assert moved["plain"].x.is_meta and moved["plain"].n.is_cpu and moved["frozen"].y == "moved by the function"
    assert mover.batch_size({"x": t(2), "plain": Plain(x=t(3, 2), n=t(2))}) == 2


def test_a_packed_collate(load):
    collate = load("packed-collate")
    assert collate.pin
    assert_same(list(DataLoader([t(2)] * 2, 2, collate_fn=collate, num_workers=1)), [t(2).repeat(2, 1)])


def test_a_loaders_batch_still_knows_its_axes(load):
    batch = load("batch")
    assert_same(bm.split(batch, 2), bm.split(objects.OTHERS["batch"](), 2))
    assert batch.dataset.fields["text"].include_lengths


def test_a_module_with_the_mixin_trains(load):
    old, new = load("module"), objects.module()
    assert old.dataset is old.loader.dataset
    assert_same((old.rows, list(old.running)), (new.rows, list(new.running)))
    for model in (old, new):
        objects.trainer(max_epochs=1).fit(model, model.loader)
    assert old.seen == new.seen and len(old.seen) == 6
    assert old.transfer_batch_to_device(load("batch"), "meta").text[1].is_cpu


def test_a_wrapper_a_report_a_description_and_an_error(load):
    assert load("data-parallel")(t(2)).dtype is torch.float64
    assert load("audit-report") == objects.OTHERS["audit-report"]()
    assert repr(load("description")).endswith("1 tensor: 8 B on cpu")
    assert isinstance(load("error"), bm.BatchMoveError) and isinstance(load("error"), ValueError)


def test_errors_keep_their_types_messages_and_notes(load):
    for old, new in zip(load("errors"), objects.errors(), strict=True):
        assert type(old) is type(new) and old.args and vars(old) == vars(new)


def test_a_registry_with_a_subclass_of_fields(load):
    moved = bm.move(Plain(x=t(2), n=t(2), other=t(2)), "meta", registry=load("registry"))
    assert moved.x.is_meta and moved.n.is_cpu and moved.other.is_cpu


def test_exported_classes_and_functions(load):
    assert load("exported") == objects.exported()
    assert [part.is_meta for part in load("partial")({"x": t(1), "n": t(1)}).values()] == [True, False]


def test_a_loaders_sampler(load):
    assert callable(load("sampler").set_epoch)


@pytest.mark.parametrize("path", (ROOT / "tests/fixtures/pickled-names-v1.txt").read_text().split())
def test_every_name_that_release_0_1_could_pickle_is_still_found(path):
    """Also those in a pickled Trainer, which is no fixture because it fits only one version of Lightning."""
    module, _, name = path.partition(":")
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


@pytest.mark.parametrize("name", objects.CHECKPOINTS)
def test_a_checkpoint_from_mid_epoch_resumes(name):
    loader, model = objects.CHECKPOINTS[name](), objects.Model()
    whole = [identify(batch) for _ in range(3) for batch in loader]
    objects.trainer().fit(model, objects.CHECKPOINTS[name](), ckpt_path=STORED / f"{name}.ckpt")
    assert model.seen == whole[objects.CHECKPOINT_STEP :]
