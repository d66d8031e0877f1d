import re

import pytest

from examples.text_classifier import BadFileError, read_csv
from tests.helpers import run, torchrun

ROWS = [("one, two; three", "a"), ('say "hi"\nthere', "b"), ("café", "a"), ("four", "b")]
CLEAN = 'text,label\n"one, two; three",a\n"say ""hi""\nthere",b\ncafé,a\nfour,b\n'


def delimited(by):
    return re.sub(r",(?=(label|a|b)\n)", by, CLEAN)


def test_the_text_classifier_learns_and_each_example_is_seen_once():
    output = run("examples/text_classifier.py", "--epochs", 2)
    counts = list(map(int, re.findall(r"rank \d saw (\d+)", output)))
    assert len(counts) == 2 and sum(counts) == int(re.search(r"training set: (\d+)", output)[1])
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) > 60 and "Epoch 1" in output


def test_the_language_model_learns():
    assert float(run("examples/language_model.py", "--epochs", 1).rpartition("perplexity: ")[2].split()[0]) < 20


def test_the_graph_classifier_learns():
    assert "accuracy: 100%" in run("examples/graph_classifier.py")


def test_the_plain_loop_sees_each_example_once_and_leaves_no_thread_to_abort_its_exit(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from examples import plain_loop\n"
        "from tests import gloo_threads\n"
        "plain_loop.main()\n"
        "assert gloo_threads.states() == []\n"
    )
    assert sum(map(int, re.findall(r"saw (\d+) examples in epoch 1", torchrun(2, script)))) == 1001


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        re.sub(r"(?<=[lab])\n", "\r\n", CLEAN).encode(),
        delimited(";").encode(),
        delimited("\t").encode(),
        f"sep=;\n{delimited(';')}".encode(),
        f"\n,\n{CLEAN.replace('café', chr(10) + 'café')}\n , \n".encode(),
        delimited(", ").replace("a\n", "a,,\n").encode(),
    ],
)
def test_csv_files_as_people_save_them(content, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    assert read_csv(path) == ROWS


def test_columns_by_name(tmp_path):
    (path := tmp_path / "data.csv").write_text("id,Label,Text\n" + "1,a,x\n2,b,y\n" * 2)
    assert read_csv(path, "text", "label") == [("x", "a"), ("y", "b")] * 2
    with pytest.raises(BadFileError, match=r"no columns named 'body'.*'Text'"):
        read_csv(path, "body")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (CLEAN.encode("cp1252"), "line 5 is not UTF-8"),
        (b"PK\x03\x04\0\0", "not a text file"),
        (f"My data\n{CLEAN}".encode(), "title"),
        (CLEAN.partition("\n")[2].encode(), "Add a header"),
        (f"{CLEAN}five, six,a\n".encode(), "line 7 has 3 columns"),
        (f"{CLEAN}five\n".encode(), "line 7 has nothing under 'label'"),
        (f'{CLEAN}"five,a\nsix,b\n'.encode(), "line 7 has a stray or unclosed quote"),
        (b"label,text\na,x\n", "by their flags"),
        (b"text,label\nx,a\n", "at least 4"),
        ("".join(f"{n},text {n},a\n" for n in range(30)).encode(), "--label-column"),
    ],
)
def test_a_bad_csv_file_names_the_cause(content, cause, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(BadFileError, match=cause):
        read_csv(path)
