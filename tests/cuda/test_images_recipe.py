"""examples/images.py, on the host: the stand-in has no cuDNN."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from examples import images
from tests.helpers import ROOT, run

THREE_RUNS = """
import runpy, sys
for arguments in ("--folder whole --compare", "--folder parts --stop-at 4", "--folder parts --workers 0"):
    sys.argv = ["images.py", "--size", "64", "--epochs", "2", *arguments.split()]
    runpy.run_path("images.py", run_name="__main__")
"""


def test_it_learns_past_a_corrupt_file_and_resumes_to_the_same_bits(tmp_path):
    shutil.copy(ROOT / "examples/images.py", tmp_path)
    output = run("-c", THREE_RUNS, cwd=tmp_path, LD_PRELOAD="", CUDA_VISIBLE_DEVICES="")
    whole, stopped, resumed = re.findall(r"after step (\d+) the weights are (\w+)", output)
    assert whole == resumed and stopped[0] == "4" and stopped[1] != whole[1] and output.count("resuming") == 1
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 75  # the commonest class is 65%
    assert re.search(r"cannot read \S+triangle/002.jpg", output) and output.count("ms of CPU time") == 2


def test_pictures_as_people_save_them(tmp_path):
    grey = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (64, 1))
    sideways = Image.Exif()
    sideways[0x0112] = 6
    for folder in ("a/deeper", "b", ".ipynb_checkpoints"):
        (tmp_path / folder).mkdir(parents=True)
    Image.fromarray(grey).save(tmp_path / "a/grey.JPG")
    Image.fromarray(grey).convert("CMYK").save(tmp_path / "a/deeper/print [1].jpeg")
    Image.fromarray(np.rot90(grey)).save(tmp_path / "b/phone.jpg", exif=sideways)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "b/16 bits.png")
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "b/größe.png")
    for stray in ("b/._phone.jpg", "b/Thumbs.db", ".ipynb_checkpoints/x.jpg", "README.txt"):
        (tmp_path / stray).write_text("no picture")
    classes, training, held_out = images.find_pictures(tmp_path)
    pictures = images.Pictures(training + held_out, 64, augment=False)
    assert classes == ["a", "b"] and len(pictures) == 5
    assert all(np.abs(pictures[row][0].numpy().astype(int) - grey).max() <= 4 for row in range(5))


def test_a_folder_with_no_classes_is_refused(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "loose.jpg")
    with pytest.raises(images.BadFolderError, match="a folder for each of at least two classes"):
        images.find_pictures(tmp_path)


def test_no_folder_is_left_out_or_taken_for_a_class_in_silence(tmp_path, capsys):
    for name in ("train/cat/a.jfif", "train/cat/b.jpg", "train/dog/a.tif", "val/cat/a.jpg", "train/notes/a.pdf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    with pytest.raises(images.BadFolderError, match="splits, not classes"):
        images.find_pictures(tmp_path)
    assert images.find_pictures(tmp_path / "train")[0] == ["cat", "dog"]
    assert "notes is no class" in capsys.readouterr().out
