import functools
import warnings

import pytest
import torch
from pytorch_lightning.utilities import rank_zero_deprecation

from tests.deprecations import watching
from tests.helpers import ROOT, run


def function_in(module, call):
    """A function that makes `call` from a frame of that module."""
    return eval("lambda: call()", {"__name__": module, "call": call})


def deprecated_in_torch(level):
    names = {"__name__": "torch.old", "warnings": warnings, "level": level}
    return eval("lambda: warnings.warn('old', FutureWarning, stacklevel=level)", names)


CALLS = {
    "blames torch": deprecated_in_torch(1),
    "blames the caller": deprecated_in_torch(2),
    "blames the user": deprecated_in_torch(4),
    "torch's decorator": torch.cuda.amp.custom_fwd,
    "Lightning's helper": functools.partial(rank_zero_deprecation, "old"),
}


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_only_a_deprecated_call_from_the_package_counts(call):
    callers = {"batchmove.new": 1, "tests.other": 0, "accelerate.other": 0}
    for module, count in callers.items():
        with warnings.catch_warnings(record=True), watching() as found:
            function_in("batchmove.wrapper", function_in(module, call))()
        assert len(found) == count, module


def test_the_projects_settings_make_it_an_error_even_if_exceptions_are_caught(tmp_path):
    (tmp_path / "test_old.py").write_text(
        "import torch, batchmove as bm\n"
        "def test_it(monkeypatch):\n"
        "    code = \"lambda self: __import__('warnings').warn('numel is deprecated') or 1\"\n"
        "    monkeypatch.setattr(torch.Tensor, 'numel', eval(code, {'__name__': 'torch._tensor'}))\n"
        "    bm.describe(torch.ones(1))\n"
    )
    output = run("-m", "pytest", "-c", ROOT / "pyproject.toml", "-p", "tests.conftest", tmp_path, code=1)
    assert "batchmove uses something that is deprecated: UserWarning: numel" in output


@pytest.mark.parametrize("category", ["DeprecationWarning", "FutureWarning"])
def test_it_is_an_error_in_another_process_too(category):
    code = f"import warnings; exec('warnings.warn(\"old\", {category})', {{'__name__': NAME, 'warnings': warnings}})"
    run("-c", code.replace("NAME", "'accelerate.other'"))
    with pytest.raises(AssertionError, match=f"deprecated: {category}: old"):
        run("-c", code.replace("NAME", "'batchmove.new'"))
