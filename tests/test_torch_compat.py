"""Each private name of torch's that the package relies on."""

import ast
import inspect
import re

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from batchmove import _torch_compat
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


def test_the_list_operators_keep_shapes_and_strides():
    tensors = [torch.arange(6.0).view(2, 3), torch.tensor(6.0)]
    with _torch_compat.below_autograd():
        views = _torch_compat.views_like(_torch_compat.flatten(tensors), tensors)
    assert [view.tolist() for view in views] == [tensor.tolist() for tensor in tensors] and views[0]._base is None
    for clone_each in (_torch_compat.clone_each, _torch_compat._clone_each):
        (clone,) = clone_each([tensors[0].t()])
        assert torch.equal(clone, tensors[0].t()) and clone.stride() == (1, 3)


def test_what_is_seen_of_tracers_and_wrappers():
    assert not _torch_compat.is_traced() and not _torch_compat.is_profiling()
    with FakeTensorMode():
        assert _torch_compat.is_traced() and _torch_compat.is_wrapper(torch.ones(1))
    assert not _torch_compat.is_wrapper(torch.nn.Parameter(torch.ones(1)))
