"""Which classes a saved batch may name, and how they are found again.

Importing a module runs its code, and so can making or dropping an instance. A file from a stranger must cause neither.
So a class is looked for only among the modules that are already imported, and is used only if it is transparent.
"""

import contextlib
import importlib
import sys
from typing import Any

from batchmove._core import object_state
from batchmove._core.routes import Kind
from batchmove._integrations import BUILT_IN_ROUTES

_PYG_BATCH = "torch_geometric.data.batch.Batch"

HARMLESS = {
    *(f"builtins.{name}" for name in ("list", "dict", "set", "int", "float", "str")),
    "torch_geometric.data.data.DataTensorAttr",
    "torch_geometric.data.data.DataEdgeAttr",
    "torch_geometric.data.feature_store.TensorAttr",
    "torch_geometric.data.graph_store.EdgeAttr",
}
"""A class that is stored as a value can be called by whatever holds it. Without `trust`, only these are restored."""


def is_shared_state(cls: type) -> bool:
    return BUILT_IN_ROUTES[cls].kind is Kind.SHARED


def is_transparent(cls: Any) -> bool:
    """Whether an instance is nothing but its items and attributes, and harmless to make and to drop."""
    if object_state.definer(cls, "__del__") or is_shared_state(cls):
        return False
    if object_state.container_base(cls) is not None:
        return True
    try:
        object_state.blank(cls, {})
    except TypeError:
        return False
    return object_state.has_attributes(cls)


def names_of(cls: type) -> list[str]:
    """One name; or two for a PyG batch, whose class is made at run time from `Batch` and its graphs' class."""
    is_pyg_batch = len(cls.__bases__) == 2 and object_state.full_name(cls.__bases__[0]) == _PYG_BATCH
    return [object_state.full_name(named) for named in (cls.__bases__ if is_pyg_batch else [cls])]


def find(names: list[str], may_import: bool) -> Any:
    """The class that `names_of` named, or `None`."""
    classes = [_find_one(name, may_import) for name in names]
    if None in classes:
        return None
    if len(classes) == 1:
        return classes[0]
    batch, graph = classes
    is_batch_of_graphs = names[0] == _PYG_BATCH and hasattr(graph, "__cat_dim__")
    return type(batch(_base_cls=graph)) if is_batch_of_graphs else None


def _find_one(name: str, may_import: bool) -> Any:
    """In "a.b.C.D" the module may be `a.b.C`, `a.b` or `a`."""
    steps = name.split(".")
    for split in range(len(steps) - 1, 0, -1):
        module = ".".join(steps[:split])
        if may_import:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        found: Any = sys.modules.get(module)
        for step in steps[split:]:
            found = getattr(found, "__dict__", {}).get(step)  # not getattr: a lazy module would import
        if isinstance(found, type):
            return found
    return None
