"""A new pickle may name only paths that are meant to last."""

import copy
import pickle
import re

import pytest
import torch
from torch.utils.data import DataLoader

import batchmove as bm
from batchmove import _pickles
from batchmove._registry import SpawnRegistrations
from tests.helpers import ROOT, Plain, bucket, run, t, text_dataset
from tests.stored import objects

LASTING_MODULES = {"batchmove", "batchmove.lightning", "batchmove.testing", "batchmove._pickles"}
PINNED = ROOT / "tests/fixtures/lasting-names.txt"


def modules_in(data):
    """From the raw bytes, so that a pickle inside the pickle counts too."""
    return {name.decode() for name in re.findall(rb"batchmove(?:\.\w+)*", data)}


def exported():
    things = [getattr(module, name) for module in (bm, bm.lightning, bm.testing) for name in module.__all__]
    return [*things, bm.Registry.default, bm.Mover.move, bm.Mover().split, bm.Handler[int]]


def dataset_loader():
    return bm.DatasetLoader(list(range(20)), 2, lengths=lambda sample: 1 + sample, shuffle=True, seed=0)


def module_with_lambdas():
    """Each of these attributes goes into sealed bytes, with objects of ours inside."""
    model, dataset = objects.module(), text_dataset()
    model.parts = [lambda: 0, bm.Fields("x", keep=["x"]), bm.Ragged(index="i"), bm.Mover(dims={"x": 1})]
    model.lambda_loader = bm.TorchtextLoader(bucket(dataset), transform=lambda batch: batch)
    return model


def attached_trainer():
    model = objects.Model()
    model.trainer = objects.trainer()
    return model.trainer


def trainer_after_a_fit(loader):
    model = objects.Model()
    model.prefetch_depth = 2
    (trainer := objects.trainer(max_epochs=1)).fit(model, loader)
    return trainer


def distributed_wrapper():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return bm.DistributedDataParallel(torch.nn.Linear(1, 1), mover=bm.Mover(keep=["n"]))


def shards():
    batch = {"x": t(4), "boxes": t(5, 4), "index": torch.tensor([0, 0, 1, 2, 3]), "plain": Plain(x=t(4))}
    return bm.split(batch, 2, dims={"boxes": bm.Ragged(index="index")})


def used_wrapper():
    wrapper = bm.DataParallel(torch.nn.Identity(), mover=bm.Mover(dims={"x": 0}), output_dims={"x": 0})
    wrapper({"x": t(4), "names": list("abcd")})
    return wrapper


MAKERS = objects.LOADERS | objects.OTHERS
MAKERS |= {
    "exported": exported,
    "ragged": lambda: bm.Mover(dims={"a": bm.Ragged(offsets="b")}, pad={"a": 0}),
    "profile": lambda: bm.profile([[1]], "cpu"),
    "shards": shards,
    "used wrapper": used_wrapper,
    "distributed wrapper": distributed_wrapper,
    "dataset loader": dataset_loader,
    "started dataset loader": lambda: objects.started(dataset_loader()),
    "loaded dataset loader": lambda: objects.loaded(dataset_loader),
    "states": lambda: [objects.started(make()).state_dict() for make in (dataset_loader, objects.text_loader)],
    "iteration": lambda: iter(objects.text_loader()),
    "prefetched DataLoader": lambda: bm.Prefetcher(DataLoader([1], collate_fn=bm.PackedCollate(lambda rows: rows))),
    "sealed": module_with_lambdas,
    "deep copy": lambda: copy.deepcopy(module_with_lambdas()),
    "registrations for a spawned process": SpawnRegistrations,
    "attached trainer": attached_trainer,
    "trainer after a fit": lambda: trainer_after_a_fit(objects.text_loader()),
}


@pytest.fixture(autouse=True)
def _no_process_group():
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", MAKERS)
def test_a_pickle_names_no_private_file(name):
    data = pickle.dumps(MAKERS[name](), protocol=4)
    assert modules_in(data) <= LASTING_MODULES
    pickle.loads(data)


def test_the_scan_sees_into_sealed_bytes():
    loader = bm.IterableLoader([])
    loader.private = [lambda: 0, SpawnRegistrations]
    assert modules_in(pickle.dumps(loader, protocol=4)) - LASTING_MODULES == {"batchmove._registry"}


def test_the_lasting_names_are_pinned():
    """Lines may be added to the fixture. Once released, removing one breaks users' pickles."""
    _pickles.load_all()
    assert sorted(_pickles.LASTING) == PINNED.read_text().split()


def test_a_new_process_finds_each_lasting_name():
    script = (
        "import sys; from batchmove import _pickles; print(all(callable(getattr(_pickles, n)) for n in sys.argv[1:]))"
    )
    assert run("-c", script, *PINNED.read_text().split()).split()[-1] == "True"


def test_a_name_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises(AttributeError, match="upgrade batchmove"):
        _pickles.from_the_future  # noqa: B018


def test_an_error_keeps_its_own_name_in_a_traceback():
    assert type(objects.usage_error()).__module__ != "batchmove._pickles"
