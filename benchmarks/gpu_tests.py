"""Run tests/accelerator on a machine that may lack some of the libraries they use, and say what could not run."""

import collections
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import common

_MISSING = re.compile(r"ModuleNotFoundError: (?:No module named '|import of )(\w+)")


def run(paths: list[str], left_out: list[str]) -> str:
    """It returns the verdict. Each test that was skipped, or that lacks a library, is counted in `left_out`."""
    if importlib.util.find_spec("pytest") is None:
        left_out.append("the tests: pytest is not installed")
        return "not run"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command = [sys.executable, "-m", "pytest", *options, f"--junitxml={report}", *paths]
        subprocess.run(command, cwd=common.ROOT, timeout=900, check=False)
        if not report.exists():
            return "failed: pytest ended early"
        return _verdict(ElementTree.parse(report).findall(".//testcase"), left_out)


def _verdict(tests: list[ElementTree.Element], left_out: list[str]) -> str:
    passed, failed, reasons = 0, 0, collections.Counter()
    for test in tests:
        outcome = next((part for part in test if part.tag in ("failure", "error", "skipped")), None)
        module = test.get("classname") or test.get("name")  # a file that cannot be imported has only a name
        if outcome is None:
            passed += 1
        elif outcome.tag == "skipped":
            reasons[module, outcome.get("message")] += 1
        elif missing := _MISSING.search(outcome.text or ""):
            reasons[module, f"{missing[1]} is not installed"] += 1 if test.get("classname") else 0
        else:
            failed += 1
    left_out += [f"{count or 'all'} of {module}: {reason}" for (module, reason), count in reasons.items()]
    return f"failed: {failed} of {passed + failed}" if failed or not passed else f"passed: {passed}"
