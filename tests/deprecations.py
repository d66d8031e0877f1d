"""Fail a test in which the package calls something that is deprecated.

A filter by module cannot do that: a library may blame its own frame, ours, or the user's. Nor can `error`, since
the package catches exceptions in places. So this looks at the stack, for the code that called into the library.
"""

import contextlib
import re
import sys
import warnings

COMPLAINT = "batchmove uses something that is deprecated:"
_CATEGORIES = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
_WORDS = re.compile("deprecat|will be removed", re.IGNORECASE)  # torch gives many as a UserWarning
_FORK = "is multi-threaded, use of fork()"
"""Python 3.12 on says so when any DataLoader forks under pytest-xdist. The package starts no thread of its own."""
_GO_BETWEENS = {*sys.stdlib_module_names, "typing_extensions", "_py_warnings"}


def _callers(frame):
    """The packages on the stack, innermost first, with one entry for each run of frames. Lightning's count as one."""
    packages = []
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if "lightning" in package:
            # The mixin wraps the Trainer's whole run, but is not to blame for what that does by itself.
            package = "trainer" if ".loops." in module or frame.f_code.co_name == "_run" else "lightning"
        if package not in _GO_BETWEENS and package not in packages[-1:]:
            packages.append(package)
        frame = frame.f_back
    return packages


def _is_ours(frame):
    """Code in C has no frame, so there the innermost one is ours. Otherwise it is the next package's."""
    innermost, *rest = _callers(frame)
    return innermost == "batchmove" or (innermost in ("torch", "lightning", "numpy") and rest[:1] == ["batchmove"])


def _watch(report):
    show = warnings.showwarning

    def note(message, category, *where):
        is_deprecation = issubclass(category, _CATEGORIES) or _WORDS.search(str(message))
        if is_deprecation and _FORK not in str(message) and _is_ours(sys._getframe(1)):
            report(f"{COMPLAINT} {category.__name__}: {message}")
        show(message, category, *where)

    warnings.showwarning = note


@contextlib.contextmanager
def watching():
    """Gives a list of the deprecations that the package causes in the block."""
    found, show = [], warnings.showwarning
    _watch(found.append)
    try:
        yield found
    finally:
        warnings.showwarning = show


def print_from_now_on():
    """For a process that a test has started. `tests.helpers.finish` looks for the complaint in its output."""
    warnings.simplefilter("default", DeprecationWarning)
    warnings.filterwarnings("ignore", "`isinstance.treespec, LeafSpec.`", module=".*lightning")  # as in pyproject.toml
    _watch(lambda complaint: print(complaint, file=sys.stderr, flush=True))
