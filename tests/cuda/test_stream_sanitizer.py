"""The Prefetcher under torch's checker for races between streams, which needs a process of its own."""

import json

import pytest

from tests.drycuda import processes


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    report = tmp_path_factory.mktemp("sanitizer") / "report.json"
    processes.run("tests/cuda/scripts/sanitized_prefetch.py", report, compute=False)
    return json.loads(report.read_text())


@pytest.mark.parametrize("name", ["packed", "unpacked", "pinned", "another stream", "a user's to"])
def test_the_prefetcher_has_no_race(cases, name):
    assert cases[name]["races"] == []
    assert cases[name]["stream_waits"] > 0
    assert cases[name]["host_syncs"] == 0, "a host that waits hides races"


def test_the_sanitizer_sees_the_packed_path(cases):
    assert cases["packed"]["h2d"] < cases["unpacked"]["h2d"]


def test_the_sanitizer_catches_a_missing_wait(cases):
    races = cases["without the wait"]["races"]
    assert races and "possible data race" in races[0] and "aten::clone" in races[0]
