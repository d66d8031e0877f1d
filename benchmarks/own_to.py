"""Time `move` on batches whose classes have a `.to` of their own, beside Lightning, which calls it unshielded.

mmengine's and detectron2's run on a copy. torchrec's and PyTorch Frame's types have built-in handlers.

Each row needs its library: mmengine, detectron2, torchrec or pytorch-frame. Absent ones are named and left out.
"""

import contextlib
import functools
import sys
import types
from typing import Any

import common
import torch
from lightning_fabric.utilities import move_data_to_device

import batchmove as bm

META = torch.device("meta")
SAMPLES = 16
TARGET = 3


def mmengine() -> Any:
    from mmengine.structures import BaseDataElement, InstanceData, PixelData

    def sample(number: int) -> Any:
        made = BaseDataElement(metainfo={"img_id": number, "img_shape": (8, 8), "scale_factor": (1.0, 1.0)})
        made.gt_instances = InstanceData(bboxes=torch.ones(5, 4), labels=torch.arange(5))
        made.gt_sem_seg = PixelData(sem_seg=torch.ones(1, 8, 8))
        return made

    return {"inputs": torch.ones(SAMPLES, 3, 8, 8), "data_samples": [sample(n) for n in range(SAMPLES)]}


def detectron2() -> Any:
    sys.modules.setdefault("detectron2._C", types.ModuleType("_C"))  # its structures use no compiled operator
    from detectron2.structures import BitMasks, Boxes, Instances

    def sample(number: int) -> Any:
        fields = {"gt_boxes": Boxes(torch.ones(5, 4)), "gt_masks": BitMasks(torch.ones(5, 8, 8))}
        instances = Instances((8, 8), gt_classes=torch.arange(5), **fields)
        return {"file_name": f"{number}.jpg", "height": 8, "image": torch.ones(3, 8, 8), "instances": instances}

    return [sample(n) for n in range(SAMPLES)]


def torchrec() -> Any:
    from torchrec import KeyedJaggedTensor
    from torchrec.datasets.utils import Batch

    keys = [f"feature{n}" for n in range(26)]
    lengths = torch.ones(len(keys) * SAMPLES, dtype=torch.long)
    ids = KeyedJaggedTensor.from_lengths_sync(keys, torch.arange(len(lengths)), lengths)
    return Batch(torch.ones(SAMPLES, 13), ids, torch.ones(SAMPLES))


def tensor_frame() -> Any:
    import torch_frame as tf

    features = {tf.numerical: torch.ones(SAMPLES, 8), tf.categorical: torch.ones(SAMPLES, 4).long()}
    names = {kind: [f"{kind.value}{n}" for n in range(values.size(1))] for kind, values in features.items()}
    return tf.TensorFrame(features, names, torch.ones(SAMPLES))


class Sentence:
    """It points at its neighbours, and moves in place, as flair's does."""

    def __init__(self, previous: "Sentence | None") -> None:
        self.vector, self.previous, self.next = torch.ones(8), previous, None
        if previous is not None:
            previous.next = self

    def to(self, device: torch.device) -> None:
        self.vector = self.vector.to(device)


def compare(seconds: float) -> None:
    rows = []
    for build in (mmengine, detectron2, torchrec, tensor_frame):
        row = [build.__name__, "not installed", "", ""]
        with contextlib.suppress(ImportError):
            batch = build()
            movers = {"batchmove": bm.move, "Lightning": move_data_to_device}
            times = common.race({name: functools.partial(move, batch, META) for name, move in movers.items()}, seconds)
            ratio = times["batchmove"] / times["Lightning"]
            verdict = f"{ratio:.2f}x (target at most {TARGET}x: {'met' if ratio <= TARGET else 'MISSED'})"
            row[1:] = [*(f"{time * 1e6:.1f}" for time in times.values()), verdict]
        rows.append(row)
    common.report("move to meta by a class's own .to, µs", ["Batch", "batchmove", "Lightning", "Ratio"], rows)


def scale(seconds: float) -> None:
    runners = {}
    for length in (1000, 100_000):
        corpus = [Sentence(None)]
        for _ in range(length - 1):
            corpus.append(Sentence(corpus[-1]))
        runners[f"{length:,}"] = functools.partial(bm.move, corpus[length // 2], META)
    rows = [[length, f"{time * 1e6:.0f}"] for length, time in common.race(runners, seconds).items()]
    common.report("One sample that is linked to its whole corpus", ["Samples in the corpus", "µs"], rows)


if __name__ == "__main__":
    budget = 0.01 if common.parser(__doc__).parse_args().quick else 1.0
    compare(budget)
    scale(budget)
