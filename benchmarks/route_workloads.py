"""The batches of route.py. But for the crop and the JPEG, a sample costs nothing to make, so only the route counts."""

import functools
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate


@functools.cache
def noise(dtype: str) -> np.ndarray:
    """48 MiB, which is more than the processor's cache holds."""
    count = (48 << 20) // np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(1, 250, count, dtype=np.uint8).astype(dtype)


def array(index: int, dtype: str, *shape: int) -> np.ndarray:
    """Values that depend on the index, at no cost."""
    source, count = noise(dtype), math.prod(shape)
    start = index * (count + 64) % (len(source) - count) & -64
    return source[start : start + count].reshape(shape)


def tensor(index: int, dtype: str, *shape: int) -> torch.Tensor:
    """With a new storage, as a decoded sample has. torch would move a lasting one to shared memory only once."""
    return torch.from_numpy(array(index, dtype, *shape))


def between(index: int, low: int, high: int) -> int:
    return low + (index * 2654435761 >> 7) % (high - low)


def image_f32(index: int) -> Any:
    return tensor(index, "float32", 3, 224, 224), index


def image_u8(index: int) -> Any:
    return tensor(index, "uint8", 3, 224, 224), index


def numpy_hwc(index: int) -> Any:
    return array(index, "uint8", 224, 224, 3), index


def hwc_to_chw(index: int) -> Any:
    return tensor(index, "uint8", 224, 224, 3).permute(2, 0, 1), index


def crop_f32(index: int) -> Any:
    """Unlike the samples above, this one is in new memory, as a real one is."""
    left = index % 32
    return tensor(index, "uint8", 3, 256, 256)[:, left : left + 224, left : left + 224].float().div_(255), index


@functools.cache
def photo() -> bytes:
    from PIL import Image

    Image.fromarray(array(0, "uint8", 48, 64, 3)).resize((640, 480), Image.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def jpeg_f32(index: int) -> Any:
    from PIL import Image

    left = index % 64
    image = Image.open(io.BytesIO(photo())).resize((224, 224), Image.BILINEAR, (left, left, left + 400, left + 400))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255), index


def clip(index: int) -> Any:
    longest = between(index // 32, 100_000, 240_000)  # 6 to 15 s at 16 kHz
    return tensor(index, "float32", between(index, longest // 2, longest)), index


def pad_clips(samples: list[Any]) -> Any:
    clips, labels = zip(*samples, strict=True)
    lengths = torch.tensor([len(clip) for clip in clips])
    return {"audio": pad_sequence(clips, batch_first=True), "lengths": lengths, "labels": torch.tensor(labels)}


def scene(index: int) -> Any:
    objects = between(index, 1, 20)
    image = tensor(index, "float32", 3, between(index, 320, 480), between(index + 7, 400, 640))
    return image, {"boxes": tensor(index, "float32", objects, 4), "labels": tensor(index, "int64", objects)}


def as_lists(samples: list[Any]) -> Any:
    return [list(column) for column in zip(*samples, strict=True)]


def sentence(index: int) -> Any:
    return tensor(index, "int64", between(index, 8, between(index // 32, 32, 128))), index


def pad_sentences(samples: list[Any]) -> Any:
    rows, labels = zip(*samples, strict=True)
    ids = pad_sequence(rows, batch_first=True)
    return {"ids": ids, "mask": ids != 0, "types": torch.zeros_like(ids), "labels": torch.tensor(labels)}


def features(index: int) -> Any:
    return dict(zip(KEYS, tensor(index, "float32", 64, 64).unbind(), strict=True))


KEYS = [f"feature{number}" for number in range(64)]


@dataclass(frozen=True)
class Workload:
    """A dataset, and how it is batched."""

    title: str
    sample: Callable[[int], Any]
    collate: Callable[[Any], Any]
    batch_size: int
    batches: int
    is_persistent: bool = True

    def __len__(self) -> int:
        return self.batch_size * self.batches

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)

    def batch(self, number: int) -> Any:
        return self.collate([self[number * self.batch_size + row] for row in range(self.batch_size)])


WORKLOADS = {
    "image_f32": Workload("64 float images", image_f32, default_collate, 64, 16),
    "image_u8": Workload("256 uint8 images", image_u8, default_collate, 256, 16),
    "numpy_hwc": Workload("256 images as NumPy arrays", numpy_hwc, default_collate, 256, 16),
    "hwc_to_chw": Workload("256 permuted images", hwc_to_chw, default_collate, 256, 16),
    "crop_f32": Workload("64 float crops", crop_f32, default_collate, 64, 16),
    "jpeg_f32": Workload("64 images decoded from JPEG", jpeg_f32, default_collate, 64, 8),
    "new_workers": Workload("256 uint8 images, workers not persistent", image_u8, default_collate, 256, 32, False),
    "audio": Workload("32 padded audio clips", clip, pad_clips, 32, 24),
    "detection": Workload("Detection, 16 images", scene, as_lists, 16, 16),
    "text": Workload("Text, 32 padded rows", sentence, pad_sentences, 32, 120),
    "small64": Workload("64 small tensors", features, default_collate, 4, 48),
}
