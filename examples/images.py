"""Fine-tune a timm model on a folder of pictures, with a folder inside it for each class.

Rare classes are drawn as often as common ones, a corrupt file is skipped, and a run that was stopped resumes to the
same bits. With no folder it draws its own pictures. See docs/recipes/images.md.
"""

import argparse
import collections
import hashlib
import logging
import os
import random
import sys
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import timm
import torch
from PIL import Image, ImageDraw, ImageOps
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from torchvision.transforms import v2

import batchmove as bm
from batchmove.lightning import BatchMoveMixin

Files = list[tuple[Path, int]]
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")


class BadFolderError(Exception):
    """A folder that cannot be used. The message names the cause and the cure."""


class Pictures(Dataset):
    """They stay uint8, which is a quarter of the bytes on the way to the device."""

    def __init__(self, files: Files, size: int, augment: bool) -> None:
        crop = [v2.RandomResizedCrop(size, scale=(0.5, 1)), v2.RandomHorizontalFlip()]
        self.transform = v2.Compose([*(crop if augment else [v2.Resize(size), v2.CenterCrop(size)]), v2.PILToTensor()])
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[row]
        try:
            with Image.open(path) as stored:
                image = ImageOps.exif_transpose(stored)  # a phone stores its pictures sideways
        except OSError as error:
            raise OSError(f"cannot read {path}: {error}") from error
        if image.mode == "I;16":  # `convert` would make nearly all of it white
            image = image.point(lambda value: value / 256)
        return self.transform(image.convert("RGB")), label


class Classifier(BatchMoveMixin, pl.LightningModule):
    seed_steps = True  # dropout draws the same after a resume

    def __init__(self, model: str, classes: list[str]) -> None:
        super().__init__()
        self.save_hyperparameters()
        source = f"local-dir:{model}" if Path(model).is_dir() else f"hf-hub:{model}"
        self.net = timm.create_model(source, pretrained=True, num_classes=len(classes), drop_rate=0.1)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.net.pretrained_cfg[name]).view(3, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net((images - self.mean) / self.std)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return torch.nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def balanced(files: Files) -> WeightedRandomSampler:
    counts = collections.Counter(label for _, label in files)
    return WeightedRandomSampler([1 / counts[label] for _, label in files], num_samples=len(files))


def loader(files: Files, args: argparse.Namespace, train: bool) -> bm.DatasetLoader:
    return bm.DatasetLoader(
        Pictures(files, args.size, augment=train),
        args.batch_size,
        sampler=balanced(files) if train else None,
        seed_batches=True,  # the augmentation is the same after a resume, and with any number of workers
        on_error="skip",
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=torch.cuda.is_available(),
    )


def train(args: argparse.Namespace, classes: list[str], training: Files, held_out: Files) -> None:
    pl.seed_everything(0, verbose=False)
    checkpoint = args.folder / "last.ckpt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=False)["hyper_parameters"]
        if saved != {"model": args.model, "classes": classes}:
            raise BadFolderError(f"{checkpoint} is of another model or other classes. Choose another --folder.")
        print(f"resuming from {checkpoint}")
    try:
        model = Classifier(args.model, classes)
    except (OSError, ValueError) as error:
        raise BadFolderError(f"{args.model} is no timm model on the hub or in a folder: {error}") from error
    saving = {"dirpath": checkpoint.parent, "filename": checkpoint.stem, "enable_version_counter": False}
    trainer = pl.Trainer(
        callbacks=[
            pl.callbacks.ModelCheckpoint(**saving, every_n_train_steps=200),
            pl.callbacks.ModelCheckpoint(**saving, save_on_train_epoch_end=True),  # `max_steps` ends an epoch too
        ],
        max_epochs=args.epochs,
        max_steps=args.stop_at,
        deterministic="warn",
        devices=args.devices,
        enable_model_summary=False,
        logger=False,
        num_sanity_val_steps=0,
    )
    loaders = loader(training, args, train=True), loader(held_out, args, train=False)
    trainer.fit(model, *loaders, ckpt_path=checkpoint if checkpoint.exists() else None)
    if trainer.is_global_zero:
        if "accuracy" in trainer.callback_metrics:
            print(f"accuracy {trainer.callback_metrics['accuracy']:.1%} on the held-out pictures that can be read")
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        print(f"after step {trainer.global_step} the weights are {hashlib.sha256(weights).hexdigest()[:16]}")


def compare(files: Files, args: argparse.Namespace) -> None:
    """Say what loading costs in all processes, against a DataLoader of floats. That cannot skip a corrupt file."""
    files = random.Random(0).sample(files, min(500, len(files)))
    readable = Pictures(files, args.size, augment=False)
    files = [file for row, file in enumerate(files) if is_readable(readable, row)]
    files *= 1 + 30 * args.batch_size // len(files)
    floats = Pictures(files, args.size, augment=True)
    floats.transform = v2.Compose([floats.transform, v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [0.2])])
    makers = {
        "DataLoader": lambda: DataLoader(floats, args.batch_size, sampler=balanced(files), num_workers=args.workers),
        "batchmove": lambda: loader(files, args, train=True),
    }
    for name, make in makers.items():
        start = cpu_seconds()
        count = sum(len(images.clone()) for images, _ in make())  # as a copy to a device does, it reads them
        print(f"{name}: {(cpu_seconds() - start) / count * 1e3:.2f} ms of CPU time for each picture")


def is_readable(pictures: Pictures, row: int) -> bool:
    try:
        pictures[row]
    except OSError:
        return False
    return True


def cpu_seconds() -> float:
    """Of this process, and of the workers that have ended."""
    return time.process_time() + os.times().children_user + os.times().children_system


def find_pictures(root: Path) -> tuple[list[str], Files, Files]:
    """The classes, the files to train on, and a fifth of each class to hold out. Hidden files are left out."""
    by_class = collections.defaultdict(list)
    for folder in sorted(root.glob("[!.]*")):
        for path in sorted(folder.glob("**/*")):
            is_hidden = any(part.startswith(".") for part in path.relative_to(root).parts)
            if path.suffix.lower() in SUFFIXES and not is_hidden:
                by_class[folder.name].append(path)
    if len(by_class) < 2:
        raise BadFolderError(
            f"{root} needs a folder for each of at least two classes, with {', '.join(SUFFIXES)} files. "
            f"It has {len(by_class)}."
        )
    if {name.casefold() for name in by_class} <= {"train", "val", "valid", "validation", "test"}:
        raise BadFolderError(f"the folders in {root} are splits, not classes. Name the one to train on.")
    for folder in sorted(root.glob("[!.]*/")):
        if folder.is_dir() and folder.name not in by_class:
            print(f"{folder} is no class, since it has no {', '.join(SUFFIXES)} files")
    training, held_out = [], []
    for label, paths in enumerate(by_class.values()):
        for place, path in enumerate(paths):
            (held_out if place % 5 == 1 else training).append((path, label))
    if not held_out:
        raise BadFolderError(f"{root} has one picture of each class, so none can be held out. Add more.")
    return list(by_class), training, held_out


def draw_pictures(root: Path) -> None:
    """Three shapes, in unequal numbers, and one file that was cut short."""
    chance = random.Random(0)

    def colour(low: int) -> tuple[int, ...]:
        return tuple(chance.randrange(low, low + 110) for _ in range(3))

    for shape, corners, count in (("circle", 40, 150), ("square", 4, 60), ("triangle", 3, 20)):
        (root / shape).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture = Image.new("RGB", (320, 240), colour(0))
            around = chance.randrange(130, 190), chance.randrange(100, 140), chance.randrange(50, 90)
            ImageDraw.Draw(picture).regular_polygon(around, corners, chance.randrange(360), colour(145))
            picture.save(root / shape / f"{number:03}.jpg")
    damaged = root / "triangle" / "002.jpg"
    damaged.write_bytes(damaged.read_bytes()[:1000])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, nargs="?", help="a folder with a folder for each class")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="its name on the hub, or a folder")
    parser.add_argument("--folder", type=Path, default=Path("classifier"), help="for the checkpoint")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--stop-at", type=int, default=-1, metavar="STEP", help="stop at this optimizer step")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=224, help="in pixels")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--compare", action="store_true", help="first measure the loading against a DataLoader's")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.devices, args.workers + 1, args.size - 63) < 1:
        parser.error("the size must be at least 64, the workers at least 0, and every other number at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    root = args.pictures or args.folder / "pictures"
    if args.pictures is None and not root.exists():
        draw_pictures(root)
    try:
        classes, training, held_out = find_pictures(root)
        print(f"{len(training)} pictures to train on, in {len(classes)} classes")
        if args.compare and "LOCAL_RANK" not in os.environ:  # Lightning runs this script again for each further device
            compare(training, args)
        train(args, classes, training, held_out)
    except BadFolderError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    warnings.filterwarnings("default", category=bm.BatchMoveWarning)  # they name the files that were skipped
    main()
