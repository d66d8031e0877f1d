import functools
import gc
import importlib
import importlib.metadata
import sys

import pytest

_entry_points = functools.cache(importlib.metadata.entry_points)


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def _plugins_are_looked_up_once(monkeypatch):
    """Each new Trainer reads every installed package's entry points, which is a quarter of a small fit's time."""
    for package in ("lightning_fabric", "lightning.fabric"):
        if registry := sys.modules.get(f"{package}.utilities.registry"):
            monkeypatch.setattr(registry, "entry_points", _entry_points, raising=False)


@pytest.fixture
def quick_collections(pl):
    """The collector leaves out the millions of objects that the imports made. A pass over them takes a second."""
    gc.freeze()
    yield
    gc.unfreeze()
