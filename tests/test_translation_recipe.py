import re
import shutil

import pytest

from examples import translation
from examples.translation import BadFileError, read_pairs, spelt_numbers
from tests.helpers import ROOT, run
from tests.lightning.recorder import on_ranks

SOURCE, TARGET = "zwei\nfünf , drei\nNA\n007\n", "two\nfive , three\nNA\n007\n"


def test_it_learns_through_a_stop_and_translates_in_order_from_the_checkpoint_alone(tmp_path):
    shutil.copy(ROOT / "examples/translation.py", tmp_path)
    pairs = [pair for pair in spelt_numbers(2400) if pair[0].count(",") < 2]
    for name, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(lines), "utf-8")
    training = ["translation.py", "--pairs", "de", "en", "--max-tokens", 100]

    stopped = run(*training, "--stop-at", 7, "--compare", cwd=tmp_path)
    alone, shared = map(int, re.findall(r"pairs in (\d+) steps", stopped))
    assert shared < 0.6 * alone and "BLEU" not in stopped
    resumed = run(*training, "--epochs", 3, cwd=tmp_path)
    assert "resuming" in resumed and float(re.search(r"BLEU ([\d.]+)", resumed)[1]) > 90

    (tmp_path / "new").write_text("drei und zwanzig , vierzig\n\nunbekannt\nfünf und dreißig\nzwanzig\n", "utf-8")
    run("translation.py", "--translate", "new", "--max-tokens", 12, cwd=tmp_path)
    first, blank, _, *last = (tmp_path / "translator/translations.txt").read_text().splitlines()
    assert (first, blank, last) == ("twenty three , forty", "", ["thirty five", "twenty"])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="trained on other pairs"):
        patch.setattr("sys.argv", ["translation.py", "--folder", str(tmp_path / "translator")])
        patch.setattr(translation, "spelt_numbers", lambda count: [("ja", "yes")] * 9)
        patch.setenv("PL_GLOBAL_SEED", "0")
        translation.main()


def test_the_gradient_is_that_of_one_large_batch():
    assert on_ranks(2, "tests/scripts/token_weights.py").count("is done") == 2


def read(tmp_path, source, target=TARGET):
    (tmp_path / "de").write_bytes(source)
    (tmp_path / "en").write_text(target)
    return read_pairs(tmp_path / "de", tmp_path / "en")


@pytest.mark.parametrize(
    "source",
    [SOURCE, f"\ufeff{SOURCE}", SOURCE.replace("\n", " \r\n"), f"{SOURCE}\n\n", SOURCE.replace(" ", "\u2028").strip()],
)
def test_files_as_people_save_them(source, tmp_path):
    assert read(tmp_path, source.encode()) == list(zip(SOURCE.splitlines(), TARGET.splitlines(), strict=True))


def test_a_blank_line_takes_its_partner_along(tmp_path):
    assert read(tmp_path, f"\n{SOURCE}".encode(), f"lost\n{TARGET}") == read(tmp_path, SOURCE.encode())
    assert read(tmp_path, f"{SOURCE}\n".encode(), f"{TARGET}lost\n") == read(tmp_path, SOURCE.encode())


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "no text"),
        (SOURCE.encode("cp1252"), "line 2 of .* is not UTF-8"),
        ("a\nb\nc\nd".encode("utf-16-le"), "line 1 of .* is not UTF-8"),
        (f"{SOURCE}mehr".encode(), "has 5 lines, but .* has 4"),
        (b"wort " * 251, "line 1 .* over 250 words"),
        (b"a\n\nc\nd", "3 pairs.*at least 4"),
    ],
)
def test_a_bad_file_names_the_cause(source, cause, tmp_path):
    with pytest.raises(BadFileError, match=cause):
        read(tmp_path, source)
