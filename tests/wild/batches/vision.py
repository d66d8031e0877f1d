"""Real batches: vision."""

import sys
import types

import numpy as np
import torch

from tests.wild.case import LENGTHS, ONE_EACH, Case, each, rand, real, xyxy


def _tv_sample(i):
    from torchvision import tv_tensors as tv

    k = LENGTHS[i]
    boxes = tv.BoundingBoxes(xyxy(i, k), format="XYXY", canvas_size=(8 + k, 8))
    masks = tv.Mask((rand(i, k, 8 + k, 8) > 0.5).to(torch.uint8))
    return tv.Image(rand(i, 3, 8 + k, 8)), {"boxes": boxes, "masks": masks, "labels": torch.arange(k), "image_id": i}


@real
def torchvision_detection():

    return Case(each(_tv_sample, lambda samples: tuple(zip(*samples, strict=False))))  # as in its reference scripts


@real
def torchvision_tv_tensors():
    """Stacked tv_tensors, as v2 transforms take them for a whole batch."""
    from torchvision import tv_tensors as tv

    def make(ix):
        points = tv.KeyPoints(torch.stack([rand(i, 3, 2) for i in ix]), canvas_size=(8, 8))
        return {
            "image": tv.Image(torch.stack([rand(i, 3, 8, 8) for i in ix])),
            "points": points,
            "mask": tv.Mask(torch.stack([rand(i, 8, 8).round().long() for i in ix])),
        }

    return Case(make, soft="a Tensor for|canvas_size")


@real
def torchvision_imagelist():
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    transform = GeneralizedRCNNTransform(8, 16, [0.5] * 3, [0.2] * 3)

    def targets(ix):
        return [{"boxes": xyxy(i, LENGTHS[i]), "labels": torch.arange(LENGTHS[i])} for i in ix]

    return Case(lambda ix: transform([rand(i, 3, 8 + LENGTHS[i], 8) for i in ix], targets(ix)))


def _monai_sample(i):
    from monai import transforms as T
    from monai.data import MetaTensor

    def volume(seed):
        affine = torch.diag(torch.tensor([1.0 + i, 1, 1, 1], dtype=torch.float64))
        return MetaTensor(rand(seed, 1, 6, 6, 6), affine=affine, meta={"filename_or_obj": f"scan{i}.nii"})

    sample = {"image": volume(i), "label": volume(i + 50)}
    return T.SpatialCropd(["image", "label"], roi_start=[i % 3] * 3, roi_end=[i % 3 + 4] * 3)(sample)


def _monai_view(batch):
    from monai.data import MetaTensor

    def show(t):
        return {"t": t, "meta": t.meta, "ops": t.applied_operations, "is_batch": t.is_batch}

    return {k: show(v) if isinstance(v, MetaTensor) else v for k, v in batch.items()}


@real
def monai_metatensor():
    from monai.data import list_data_collate

    return Case(each(_monai_sample, list_data_collate), _monai_view, host=r"\.(meta|ops)\.", ignore=r"\.t\.|\.id$")


@real
def torchio_subjects():
    import torchio as tio

    def subject(i):
        image = tio.ScalarImage(tensor=rand(i, 1, 4, 4, 4), affine=np.diag([1.0 + i, 1, 1, 1]))
        return tio.Subject(
            t1=image, seg=tio.LabelMap(tensor=rand(i, 1, 4, 4, 4).round().long()), age=30 + i, name=f"s{i}"
        )

    return Case(each(subject, tio.SubjectsLoader._collate))


def _mm_sample(i, counts=LENGTHS):
    from mmengine.structures import BaseDataElement, InstanceData, PixelData

    sample = BaseDataElement(metainfo={"img_id": i, "img_shape": (8, 8), "scale_factor": (1.0, 1.0)})
    sample.gt_instances = InstanceData(bboxes=xyxy(i, counts[i]), labels=torch.arange(counts[i]))
    sample.gt_sem_seg = PixelData(sem_seg=rand(i, 1, 8, 8).round().long())
    return {"inputs": rand(i, 3, 8, 8), "data_samples": sample}


@real
def mmengine_pseudo_collate():
    from mmengine.dataset import pseudo_collate

    return Case(each(_mm_sample, pseudo_collate))


@real
def mmengine_default_collate():
    from mmengine.dataset import default_collate as collate

    return Case(each(_mm_sample, collate))


def _detectron2():
    """Its structures are pure Python; its compiled operators have no build for this torch, and are not used."""
    sys.modules.setdefault("detectron2._C", types.ModuleType("detectron2._C"))


@real
def detectron2_mapper_dicts():
    _detectron2()
    from detectron2.structures import BitMasks, Boxes, Instances

    def sample(i):
        k = LENGTHS[i]
        found = Instances(
            (8, 8), gt_boxes=Boxes(xyxy(i, k)), gt_classes=torch.arange(k), gt_masks=BitMasks(rand(i, k, 8, 8) > 0.5)
        )
        return {"file_name": f"{i}.jpg", "height": 8, "width": 8, "image": rand(i, 3, 8, 8), "instances": found}

    return Case(each(sample, list))


@real
def detectron2_imagelist():
    _detectron2()
    from detectron2.structures import ImageList

    return Case(each(lambda i: rand(i, 3, 8 + LENGTHS[i], 8), ImageList.from_tensors))


@real
def kornia_poses():
    """Its Lie groups and quaternions are nn.Modules that hold data."""
    from kornia.geometry.liegroup import Se3

    return Case(
        lambda ix: {
            "image": torch.stack([rand(i, 3, 8, 8) for i in ix]),
            "pose": Se3.exp(torch.stack([rand(i, 6) for i in ix])),
        },
        lambda b: {"image": b["image"], "q": b["pose"].r.q.data, "t": getattr(b["pose"].t, "data", None)},
    )


def _yolo(counts):
    from ultralytics.data.dataset import YOLODataset

    def sample(i):
        k = counts[i]
        return {
            "im_file": f"{i}.jpg",
            "ori_shape": (8, 8),
            "img": (rand(i, 3, 8, 8) * 255).byte(),
            "cls": torch.full((k, 1), float(i)),
            "bboxes": rand(i, k, 4),
            "batch_idx": torch.zeros(k),
        }

    return Case(each(sample, YOLODataset.collate_fn))


@real
def ultralytics_flat():
    return _yolo(LENGTHS)


@real
def detr_nested_tensor():
    """transformers' port of DETR's NestedTensor and its padding function."""
    from transformers.loss.loss_for_object_detection import nested_tensor_from_tensor_list as pad

    def target(i):
        return {
            "boxes": rand(i, LENGTHS[i], 4),
            "labels": torch.arange(LENGTHS[i]),
            "image_id": torch.tensor([i]),
            "size": torch.tensor([8, 8]),
        }

    return Case(lambda ix: (pad([rand(i, 3, 8 + LENGTHS[i], 8) for i in ix]), tuple(map(target, ix))))


@real
def ultralytics_as_many_boxes_as_images():
    return _yolo(ONE_EACH)


@real
def mmengine_few_instances():
    from mmengine.dataset import default_collate as collate

    return Case(each(lambda i: _mm_sample(i, [1] * 8), collate))
