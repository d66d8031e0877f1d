import ast
import inspect

import batchmove as bm
from tests.helpers import ROOT

# A module may import those of its own layer and of the layers before it.
LAYERS = [
    ["_pickles"],
    ["_torch_compat"],
    ["_core"],
    ["_handlers"],
    ["_integrations"],
    ["_spawn"],
    ["_registry", "_move", "_split"],
    ["_engine"],
    ["_mover", "_functions"],
    ["_loaders", "_parallel"],
    ["_diagnostics", "lightning", "testing"],
    ["__main__", "__init__"],
]
LAYER = {name: number for number, names in enumerate(LAYERS) for name in names}
SOURCES = sorted((ROOT / "batchmove").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        own = LAYER[path.relative_to(ROOT / "batchmove").parts[0].removesuffix(".py")]
        used = [name.split(".")[1] for name in imports(path) if name.startswith("batchmove.")]
        assert [name for name in used if LAYER[name] > own] == [], path


def test_planning_needs_only_numpy():
    assert {name.split(".")[0] for name in imports(ROOT / "batchmove/_loaders/plan.py")} <= {
        *("numpy", "heapq", "collections", "typing")
    }


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def public_surface():
    surface = {name: getattr(bm, name) for name in bm.__all__}
    for module in (bm.lightning, bm.testing):
        surface |= {f"{module.__name__.partition('.')[2]}.{name}": getattr(module, name) for name in module.__all__}
    surface["Prefetcher (resumable)"] = type(bm.Prefetcher(bm.IterableLoader([])))
    for name, obj in surface.items():
        if not isinstance(obj, type):
            yield name + signature(obj)
            continue
        ours = [base for base in obj.__mro__ if base.__module__.startswith("batchmove")]
        yield name + (signature(obj.__init__) if any("__init__" in vars(base) for base in ours) else "")
        for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
            value = getattr(obj, member)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def test_the_public_names_and_signatures_are_pinned():
    """Lines may be added to the fixture. Changing or removing one breaks users' programs."""
    assert list(public_surface()) == (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines()


def test_type_checkers_see_every_public_name():
    assert {name.rpartition(".")[2] for name in imports(ROOT / "batchmove/__init__.py")} >= set(bm.__all__)
