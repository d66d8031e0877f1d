"""Read what PyG stores: the attributes of each node and edge type, and the records that collation leaves."""

from typing import Any

RECORDS = ("_slice_dict", "_inc_dict", "_num_graphs", "_num_nodes")


def items_of(store: Any) -> dict[str, Any]:
    return store.__dict__["_mapping"]  # type: ignore[no-any-return]


def stores_of(data: Any) -> dict[Any, Any]:
    return {store.__dict__.get("_key"): store for store in data.stores}


def record_of(data: Any, name: str, key: Any = None) -> Any:
    """The collation record `name`: the whole of it, or the part for the store `key`."""
    record = data.stores[0].__dict__.get(name)
    return record if key is None or record is None else record.get(key)
