"""Run the examples in the package's docstrings.

They are found in the source. doctest's own search would pass over whatever `@public` has given another module.
"""

import ast
import doctest
import importlib
import inspect
import pydoc

import pytest

import batchmove as bm
from tests.helpers import ROOT


def docstrings_with_examples():
    for path in sorted((ROOT / "batchmove").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            is_documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if is_documented and ">>>" in (text := ast.get_docstring(node) or ""):
                yield pytest.param(module, text, id=f"{module}:{getattr(node, 'name', '')}")


@pytest.mark.parametrize(("module", "text"), list(docstrings_with_examples()))
def test_an_example_prints_what_it_shows(module, text):
    names = dict(vars(importlib.import_module(module)))
    examples = doctest.DocTestParser().get_doctest(text, names, module, module, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted and not failed


def test_help_and_source_work_under_the_public_names():
    manual = pydoc.render_doc(bm, renderer=pydoc.plaintext)
    assert [name for name in bm.__all__ if f"{name}(" not in manual] == []
    assert "Undo `split`" in pydoc.render_doc(bm.Mover, renderer=pydoc.plaintext)
    for function in (bm.move, bm.describe, bm.explain, bm.Mover.split, bm.Registry.default):
        assert f"def {function.__name__}(" in inspect.getsource(function)
