"""The docs' examples run and their links lead somewhere. Porting recipes compare with the peers."""

import collections
import re

import numpy as np
import pytest
from support import TESTS, noise

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(text):
    scope = {}
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        exec(block, scope)
    return scope


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/reference.md",
        "docs/exactness.md",
        "docs/equivariance.md",
        "docs/filters.md",
        "docs/large-kernels.md",
        "docs/ndimage.md",
        "docs/signals-and-volumes.md",
    ],
)
def test_examples(page):
    run_examples((ROOT / page).read_text("utf-8"))


@pytest.mark.parametrize(
    ("heading", "library"),
    [
        ("PyTorch", "torch"),
        ("`scipy.signal`", "scipy"),
        ("OpenCV", "cv2"),
        ("Image pyramids", "cv2"),
    ],
)
def test_porting_recipes(heading, library):
    pytest.importorskip(library)
    start, *sections = (ROOT / "docs" / "porting.md").read_text("utf-8").split("\n## ")
    (section,) = (text for text in sections if text.startswith(heading + "\n"))
    run_examples(start + section)


def recipes_of(page):
    return run_examples((ROOT / "docs" / page).read_text("utf-8"))


def test_the_jax_recipe_under_every_transformation(rng):
    jax = pytest.importorskip("jax")
    for library in ("torch", "xarray", "astropy"):  # for the page's other examples
        pytest.importorskip(library)
    ours = recipes_of("arrays.md")["jax_conv2d"](stride=2, padding=1)
    xs, ws = noise(rng, (3, 2, 3, 10, 9)), noise(rng, (3, 4, 3, 3, 3))

    def theirs(x, w):
        return jax.lax.conv_general_dilated(x, w, (2, 2), [(1, 1)] * 2)

    def results(conv):
        gradients = jax.grad(lambda x, w: jax.numpy.sin(conv(x, w)).sum(), (0, 1))
        return jax.tree.leaves(
            [
                jax.jit(conv)(xs[0], ws[0]),
                jax.vmap(conv)(xs, ws),
                gradients(xs[0], ws[0]),
                jax.jit(jax.vmap(gradients, (0, None)))(xs, ws[0]),
            ]
        )

    for result, expected in zip(results(ours), results(theirs), strict=True):
        np.testing.assert_allclose(result, expected, 0, 1e-4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("top", ["fastequi", "kernels", "bench", "tests"])
def test_no_folder_has_over_16_modules(top):
    counts = collections.Counter(path.parent for path in (ROOT / top).rglob("*.py"))
    assert {folder: count for folder, count in counts.items() if count > 16} == {} != counts


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    paths = [
        path
        for top in ("fastequi", "kernels", "tests")
        for path in [ROOT / top, *(ROOT / top).rglob("*")]
    ]
    known = [path.as_posix() + "/" * path.is_dir() for path in paths]
    assert named and [n for n in named if not any(k.endswith(f"/{n}") for k in known)] == []
