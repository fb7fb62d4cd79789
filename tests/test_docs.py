"""The docs' examples run and their links lead somewhere. Porting recipes compare with the peers."""

import re

import pytest
from support import TESTS

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(text):
    scope = {}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(block, scope)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/reference.md", "docs/exactness.md", "docs/equivariance.md"]
)
def test_examples(page):
    run_examples((ROOT / page).read_text("utf-8"))


@pytest.mark.parametrize(
    ("heading", "library"),
    [
        ("PyTorch", "torch"),
        ("`scipy.signal`", "scipy"),
        ("`scipy.ndimage`", "scipy"),
        ("OpenCV", "cv2"),
    ],
)
def test_porting_recipes(heading, library):
    pytest.importorskip(library)
    start, *sections = (ROOT / "docs" / "porting.md").read_text("utf-8").split("\n## ")
    (section,) = (text for text in sections if text.startswith(heading + "\n"))
    run_examples(start + section)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
