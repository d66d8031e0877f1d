"""The runner of scripts must not let a broken rank hang the tests."""

import pytest

from tests.drycuda import processes


def run(source, directory, **options):
    (script := directory / "script.py").write_text(f"import os, sys, time\n{source}")
    return processes.run(script, "argument", processes=2, compute=False, **options)


def test_each_rank_is_on_drycuda_and_gets_the_arguments(tmp_path):
    source = "from tests import drycuda\nprint(os.environ['RANK'], sys.argv[1], drycuda.is_loaded())"
    assert run(source, tmp_path) == ["0 argument True\n", "1 argument True\n"]


@pytest.mark.timeout(60)
def test_a_rank_that_fails_ends_the_others(tmp_path):
    with pytest.raises(AssertionError, match="rank 1 failed"):
        run("sys.exit('rank 1 failed') if os.environ['RANK'] == '1' else time.sleep(600)", tmp_path)


def test_ranks_that_hang_are_ended(tmp_path):
    with pytest.raises(AssertionError, match="it hung"):
        run("time.sleep(600)", tmp_path, timeout=0.5)
