"""Tell which classes of the main script a spawned child has too, since it runs that script again.

cloudpickle sends a class of the main script as a copy, and that is not the class which the child's own run of the
script makes: `isinstance` would fail there. Such a class must go by name.
"""

import ast
import functools
import sys
import tokenize
from collections.abc import Iterator


def child_defines(cls: type) -> bool:
    main = sys.modules["__main__"]
    if cls.__module__ != "__main__" or getattr(main, cls.__qualname__, None) is not cls:
        return False
    if main.__spec__ is not None and main.__spec__.name.endswith("__main__"):
        return False  # spawning does not run a package's __main__ again
    return cls.__qualname__ in _unguarded_names(getattr(main, "__file__", None))


@functools.lru_cache(maxsize=4)
def _unguarded_names(script: str | None) -> frozenset[str]:
    """The names that a script binds outside `if __name__ == "__main__"`."""
    try:
        with tokenize.open(script or "") as source:
            return frozenset(_bound_names(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError):
        return frozenset()


def _bound_names(node: ast.AST) -> Iterator[str]:
    is_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    if isinstance(node, ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not is_guard and not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)
