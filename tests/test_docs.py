import doctest
import re

import pytest

import batchmove as bm
from tests.helpers import ROOT, run, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
STOP_AND_RESUME = """
import os
os.chdir(Path(__file__).parent)
dist.init_process_group("gloo")
train("cpu", Path("whole.pt"))
move, moves = bm.move, iter(range(3))
bm.move = lambda *arguments, **options: (next(moves), move(*arguments, **options))[1]
try:
    train("cpu", Path("parts.pt"))
except StopIteration:
    bm.move = move
dist.barrier()
train("cpu", Path("parts.pt"))
dist.destroy_process_group()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    assert "BatchMoveWarning" not in run("page.py", cwd=tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "pycon")], ids=lambda page: page.name)
def test_the_pycon_blocks_of_a_page_print_what_they_show(page):
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "pycon")), {}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


def test_the_plain_loop_of_the_quick_start_ends_alike_after_a_stop(tmp_path):
    (program,) = blocks(ROOT / "docs/quick-start.md", "py")
    (tmp_path / "loop.py").write_text(program.replace('if __name__ == "__main__":', "if False:") + STOP_AND_RESUME)
    means = re.findall(r"the mean of 37 scores is (-?\d+\.\d+)", torchrun(2, tmp_path / "loop.py"))
    assert len(means) == 4 and len(set(means)) == 1


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)$", target.read_text().lower(), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_reference_and_the_readme_leave_nothing_out():
    assert [name for name in bm.__all__ if f"`{name}" not in (ROOT / "docs/api.md").read_text()] == []
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in PAGES[0].read_text()] == []
