"""The Hugging Face types that no general handler gets right. Nothing here imports transformers.

A `BatchEncoding` has a `.to`, but that works in place and would hide its tensors from the rules. It is opened like any
mapping. A key-value cache holds a list of layers, which would otherwise be taken for samples.
"""

from typing import Any

import torch

from batchmove._core import object_state
from batchmove._core.handler import Children, ExtendedHandler
from batchmove._core.integration import Integration
from batchmove._core.patterns import Pattern, Rule, compile_rule
from batchmove._handlers.containers import DictLike
from batchmove._handlers.custom_collections import Wrapper


class Cache(ExtendedHandler):
    """A key-value cache, or one of its layers. Its flags and counters are no data, and its layers no samples."""

    name = "cache"

    def flatten(self, obj: Any) -> Children:
        return {name: value for name, value in object_state.attributes(obj).items() if _is_data(value)}

    def rebuild(self, obj: Any, children: Children) -> Any:
        new = object_state.clone(obj, **children)
        if isinstance(vars(new).get("device"), torch.device) and isinstance(children.get("keys"), torch.Tensor):
            new.device, new.dtype = children["keys"].device, children["keys"].dtype
        return new

    def own_dims(self, obj: Any) -> Rule | None:
        lists = (name for name, value in self.flatten(obj).items() if isinstance(value, list))
        return compile_rule(Pattern("dims", (name, "*"), 0) for name in lists)


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor) or type(value).__module__.startswith("transformers.")


INTEGRATION = Integration(
    handlers={
        "transformers.tokenization_utils_base.BatchEncoding": lambda cls: Wrapper(cls, ("_n_sequences",)),
        "transformers.feature_extraction_utils.BatchFeature": lambda cls: Wrapper(cls, ("skip_tensor_conversion",)),
        "transformers.utils.generic.ModelOutput": lambda cls: DictLike(),
        "transformers.cache_utils.Cache": lambda cls: Cache(),
        "transformers.cache_utils.CacheLayerMixin": lambda cls: Cache(),
    },
    shared=["datasets.arrow_dataset.Dataset"],
)
