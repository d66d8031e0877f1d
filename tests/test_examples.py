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
        re.sub(r"(?<=[lab])\n", "\r\n", CLEAN).encode(),
        delimited(";").encode(),
        delimited("\t").encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        delimited(";").replace("text;label", '"text";"label"').encode("utf-8-sig"),
        f"\n\n{delimited(';')};\n".encode(),
        f" \n\t\n{CLEAN}".encode(),
        (CLEAN + "text,label\n").encode(),
        b'label,text\na,"one, two; three"\nb,"say ""hi""\nthere"\na,caf\xc3\xa9\nb,four\n',
        f"\n,\n{CLEAN.replace('café', chr(10) + 'café')}\n , \n".encode(),
        delimited(", ").encode(),
        CLEAN.replace("label\n", "label,,\n").replace("a\n", "a,,\n").encode(),
    ],
)
def test_csv_files_as_people_save_them(content, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    assert read_csv(path) == ROWS


@pytest.mark.parametrize(
    "texts", [["NA", "null", "None", "nan"], ["007", "1e3", "1.50", "2"], ["True", "#1", "N/A", "x" * 200_000]]
)
def test_every_cell_stays_text(texts, tmp_path):
    rows = list(zip(texts, ["01", "NA"] * 2, strict=True))
    (path := tmp_path / "data.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    assert read_csv(path) == rows


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("review,stars", "{text},{label}", ()),
        ("stars,Text", "{label},{text}", ()),
        ("label,review", "{label},{text}", ()),
        ("id,label,text", "7,{label},{text}", ()),
        ("\treview\tstars", "7\t{text}\t{label}", ()),  # as pandas writes its index
        ("stars,review", "{label},{text}", ("review",)),
        ("stars,review", "{label},{text}", (None, "stars")),
    ],
)
def test_columns_that_no_flag_names(header, row, flags, tmp_path):
    rows = [("x", "a"), ("y", "b")] * 2
    lines = [header, *(row.format(text=text, label=label) for text, label in rows)]
    (path := tmp_path / "data.csv").write_text("\n".join(lines))
    assert read_csv(path, *flags) == rows


def test_columns_by_name(tmp_path):
    (path := tmp_path / "data.csv").write_text("id,Label,Text\n" + "1,a,x\n2,b,y\n" * 2)
    assert read_csv(path, "text", "label") == [("x", "a"), ("y", "b")] * 2
    with pytest.raises(BadFileError, match=r"no columns named 'body'.*'Text'"):
        read_csv(path, "body")
    with pytest.raises(BadFileError, match=r"both 'Label'.*by their flags"):
        read_csv(path, "label")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (CLEAN.encode("cp1252"), "line 5 is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1 is not UTF-8"),
        (b"PK\x03\x04\x14\0\x08\x08\xb7", "Save the file as CSV"),
        (b"text\nx\ny\n", "fewer than two columns"),
        (b",\n,\n", "fewer than two columns"),
        (b"text,label,text\nx,a,y\n", "2 columns named 'text'"),
        (b"text,label\nx,y,a\n", "2 fields in line 2, saw 3"),
        (f"My data\n{CLEAN}".encode(), "title"),
        (CLEAN.partition("\n")[2].encode(), "Add a header"),
        (f"{CLEAN}five, six,a\n".encode(), "2 fields in line 6, saw 3.*Put quotes around"),
        (f"{CLEAN}five\n".encode(), "'five'.* has nothing under 'label'"),
        (f'{CLEAN}"five,a\nsix,b\n'.encode(), "unexpected end of data.*double the quotes"),
        (b"text,label\nx,a\n", "at least 4"),
        ("".join(f"{n},text {n},a\n" for n in range(30)).encode(), "--label-column"),
    ],
)
def test_a_bad_csv_file_names_the_cause(content, cause, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(BadFileError, match=cause):
        read_csv(path)
