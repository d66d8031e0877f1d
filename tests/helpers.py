"""What several test files share. Nothing here uses batchmove."""

import collections
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import torch

from tests import deprecations


class _NoTorchtext:
    """benchmarks/gpu.py runs the tests on machines that lack it. Only those that use it are then left out."""

    def __getattr__(self, name):
        raise AttributeError(name) if name.startswith("_") else ModuleNotFoundError("No module named 'torchtext'")


try:
    from torchtext import data
except (ImportError, OSError):
    data = _NoTorchtext()

ROOT = Path(__file__).parent.parent
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    y: object = None


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Rows(list):
    pass


def t(*shape):
    return torch.arange(float(np.prod(shape, dtype=int))).reshape(shape)


def members(obj):
    """One level of an object, by key."""
    if hasattr(type(obj), "stores"):
        return {store._key: dict(store) for store in obj.stores}
    if type(obj).__module__ == "torchtext.data.batch":
        return {key: list(value) if key == "fields" else value for key, value in vars(obj).items() if key != "dataset"}
    if isinstance(obj, collections.abc.Mapping):
        return dict(obj)
    if isinstance(obj, list | tuple | collections.deque | collections.UserList):
        return dict(enumerate(obj))
    if dataclasses.is_dataclass(obj) or isinstance(obj, Plain | types.SimpleNamespace):
        return vars(obj)
    return None


def tensors(obj):
    if isinstance(obj, torch.Tensor):
        return [obj]
    return [tensor for member in (members(obj) or {}).values() for tensor in tensors(member)]


def assert_same(a, b, path=()):
    assert type(a) is type(b), (path, a, b)
    if isinstance(a, torch.Tensor):
        assert a.dtype == b.dtype and a.layout == b.layout, path
        rows = zip(a.unbind(), b.unbind(), strict=True) if a.is_nested else [(a.to_dense(), b.to_dense())]
        assert all(torch.equal(x.cpu(), y.cpu()) for x, y in rows), (path, a, b)
    elif isinstance(a, np.ndarray):
        assert np.array_equal(a, b), (path, a, b)
    elif members(a) is None:
        assert a == b, (path, a, b)
    else:
        assert list(members(a)) == list(members(b)), path
        for key, member in members(a).items():
            assert_same(member, members(b)[key], (*path, key))


def notes(error):
    return "\n".join(getattr(error, "__notes__", []))


def text_dataset(count=23, extra=(), texts=None, **options):
    """Examples whose `row` field is their index."""
    text, label = data.Field(**{"include_lengths": True, "tokenize": lambda s: s.split()} | options), data.LabelField()
    fields = [("text", text), ("label", label), ("row", data.Field(sequential=False, use_vocab=False)), *extra]
    texts = texts or [" ".join(f"w{(i * j) % 11}" for j in range(1 + i * 7 % 9)) for i in range(count)]
    rows = [[words, f"l{i % 3}", i, *[words] * len(extra)] for i, words in enumerate(texts)]
    dataset = data.Dataset([data.Example.fromlist(row, fields) for row in rows], fields)
    for _, field in fields:
        if getattr(field, "use_vocab", False):
            field.build_vocab(dataset)
    return dataset


def bucket(dataset, batch_size=4, **options):
    defaults = {"sort_key": lambda example: len(example.text), "sort_within_batch": True}
    return data.BucketIterator(dataset, batch_size, **defaults | options)


def stream_dataset(length=101, **options):
    fields = [("text", data.Field(**options))]
    dataset = data.Dataset([data.Example.fromlist([[f"w{i}" for i in range(length)]], fields)], fields)
    fields[0][1].build_vocab(dataset)
    return dataset


def text_batch(count=5, **options):
    dataset = text_dataset(count, **options)
    return data.Batch(dataset.examples, dataset)


def graph(nodes, **extra):
    from torch_geometric.data import Data

    ring = torch.arange(nodes)
    edges = torch.stack([ring, ring.roll(1)]).repeat(1, 2)
    return Data(x=t(nodes, 3) + nodes, edge_index=edges, edge_attr=t(2 * nodes, 2), y=nodes % 2, **extra)


def hetero_graph(users):
    from torch_geometric.data import HeteroData

    result = HeteroData(label=torch.tensor([users]))
    result["user"].x, result["item"].x = t(users, 2), t(users + 2, 4)
    result["user", "buys", "item"].edge_index = torch.stack([torch.arange(users), torch.arange(users) + 1])
    result["tag"].num_nodes = users + 1
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, cwd=ROOT, python=sys.executable, **environment):
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": _LOOPBACK}
    return subprocess.Popen(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | loopback | {"PYTHONPATH": _IMPORT_PATH, "OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


_IMPORT_PATH = f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'startup'}"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def finish(process, code=0, timeout=240):
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"it hung:\n{process.communicate()[0]}") from None
    assert process.returncode == code, output
    assert not re.search(f"^{deprecations.COMPLAINT}", output, re.MULTILINE), output
    return output


def run(*arguments, code=0, **options):
    """Run Python with a time-out, and return what it printed."""
    return finish(start(*arguments, **options), code)


def torchrun(processes, *arguments, nodes=1):
    port = free_port()
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launch += [f"--nnodes={nodes}", f"--nproc-per-node={processes}"]
    started = [start(*launch, f"--node-rank={node}", *arguments) for node in range(nodes)]
    try:
        return "".join([finish(process) for process in started])
    finally:
        for process in started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def by_rank(directory):
    return [json.loads(path.read_text()) for path in sorted(Path(directory).glob("rank*.json"))]
