import ast
import collections
import inspect
import re

import batchmove as bm
from tests.helpers import ROOT

# A module may import those of its own layer and of the layers before it.
LAYERS = [
    ["_pickles"],
    ["_torch_compat"],
    ["_core"],
    ["_handlers"],
    ["_torchtext"],
    ["_integrations"],
    ["_spawn"],
    ["_registry", "_move", "_split"],
    ["_mover", "_functions"],
    ["_epochs", "_workers", "_static_batch", "_parallel"],
    ["_loaders"],
    ["_torchtext.loader"],
    ["_diagnostics", "lightning", "transformers", "testing"],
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


def layer(name):
    parts = name.split(".")[1:]
    return LAYER.get(".".join(parts[:2]), LAYER[parts[0]])


def test_imports_point_one_way():
    for path in SOURCES:
        own = layer(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert [name for name in imports(path) if name.startswith("batchmove.") and layer(name) > own] == [], path


def private_names(tree):
    """Those that a module defines: functions, classes, variables, and attributes of `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def reached_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("batchmove"):
            yield from (alias.name for alias in node.names)


def test_no_module_reaches_into_anothers_underscore_members():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES}
    own = {path: {name for name in private_names(tree) if re.match("_[^_]", name)} for path, tree in trees.items()}
    modules = {part.removesuffix(".py") for path in SOURCES for part in path.parts}
    ours = set().union(*own.values()) - modules - set(dir(collections.namedtuple("Public", "")))
    for path, tree in trees.items():
        if not path.name.endswith("compat.py"):  # these reach into other libraries, which may use the same names
            assert set(reached_names(tree)) & (ours - own[path]) == set(), path


def test_the_core_knows_no_optional_library():
    neutral = [path for path in SOURCES if path.parent.name in ("_core", "_handlers", "_move", "_split")]
    libraries = "torchtext", "torch_geometric", "tensordict", "transformers", "lightning"
    assert [path for path in neutral if any(library in path.read_text() for library in libraries)] == []


def test_each_file_begins_by_saying_what_it_is_for():
    assert [path for path in SOURCES if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_no_two_classes_share_a_name():
    nodes = [node for path in SOURCES for node in ast.parse(path.read_text()).body]
    names = collections.Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_planning_needs_only_numpy():
    assert {name.split(".")[0] for name in imports(ROOT / "batchmove/_epochs/plan.py")} <= {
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
    """Names and optional arguments may be added to the fixture. Any other change breaks users' programs."""
    assert list(public_surface()) == (ROOT / "tests/fixtures/public-api.txt").read_text().splitlines()


def gaps_in_help(function):
    text = inspect.getdoc(function) or ""
    arguments = text.partition("Args:")[2]
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    gaps = [name for name in names if not re.search(rf"^ +[\w*, ]*\b{name}\b[\w*, ]*:", arguments, re.MULTILINE)]
    return gaps if isinstance(function, type) or re.search("Returns:|Yields:", text) else [*gaps, "Returns"]


def test_help_says_what_each_public_function_takes_and_returns():
    public = [getattr(bm, name) for name in bm.__all__ if name.islower()]
    public += [bm.testing.check_handler, bm.Ragged]
    public += [bm.Mover, bm.Fields, bm.StaticBatch, bm.DataParallel, bm.DistributedDataParallel]
    for cls in (bm.Mover, bm.Registry, bm.Handler, bm.StaticBatch):
        public += [getattr(cls, name) for name in vars(cls) if not name.startswith("_")]
    assert {function.__qualname__: gaps for function in public if (gaps := gaps_in_help(function))} == {}


def test_help_says_what_each_operation_raises():
    for name in ("move", "pin", "batch_size", "split", "concat", "scatter", "gather"):
        assert "Raises:" in getattr(bm, name).__doc__ and "Raises:" in getattr(bm.Mover, name).__doc__


def test_type_checkers_see_every_public_name():
    assert {name.rpartition(".")[2] for name in imports(ROOT / "batchmove/__init__.py")} >= set(bm.__all__)
