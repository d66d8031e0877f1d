"""Each private name of torch's that the package relies on."""

import ast
import inspect
import re

import torch

from tests.helpers import ROOT


def test_the_names_are_still_there():
    from torch.utils import _pytree
    from torch.utils.data._utils import collate, fetch

    assert callable(torch._foreach_copy_) and torch.UntypedStorage._new_shared(8).is_shared()
    assert not torch._C._are_functorch_transforms_active() and torch.autograd.forward_ad._current_level == -1
    assert collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn
    assert {"flatten_fn", "unflatten_fn", "flatten_with_keys_fn"} <= set(_pytree.SUPPORTED_NODES[dict]._fields)
    assert "self.auto_collation" in inspect.getsource(fetch._MapDatasetFetcher.fetch)


def private_names_of_torchs(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in names:
            first, *steps = name.partition("(")[0].split(".")
            if first in ("torch", "nn", "dist") and any(re.fullmatch(r"_(?!_)\w+", step) for step in steps):
                yield name


def test_no_other_file_uses_one():
    users = {path.name for path in (ROOT / "batchmove").rglob("*.py") if any(private_names_of_torchs(path))}
    assert users == {"_torch_compat.py"}
