"""Every example runs as a user would run it, passes its own checks, and leaves a picture."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from test_docs import ROOT, run_examples

import fastequi

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# The packages that an example needs, and the arguments that keep it short.
NEEDS = {
    "reaction_diffusion": (["scipy"], []),
    "deblur": (["skimage"], []),
    "out_of_core": (["scipy", "dask", "zarr"], ["1500"]),
    "shift_consistency": (["torch", "skimage", "huggingface_hub", "safetensors"], ["3"]),
}


def fetch_resnet_or_skip():
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        pytest.skip(f"the model hub did not give the ResNet's weights ({type(error).__name__})")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_example(example, tmp_path):
    packages, arguments = NEEDS[example.stem]
    for package in packages:
        pytest.importorskip(package)
    image = pytest.importorskip("matplotlib.image")
    if "huggingface_hub" in packages:
        fetch_resnet_or_skip()
    variables = {"PYTHONPATH": str(Path(fastequi.__file__).parents[1]), "MPLBACKEND": "agg"}
    printed = subprocess.check_output(
        [sys.executable, example, *arguments], cwd=tmp_path, env=os.environ | variables, text=True
    )
    assert len(re.findall(r"\d [mu]?s\b", printed)) >= 2, "a time beside the usual tool's"
    [picture] = tmp_path.glob("*.png")
    assert image.imread(picture)[..., :3].std() > 0.05


@pytest.mark.parametrize(
    ("page", "package"),
    [("hot-loops", "numba"), ("dask", "zarr"), ("gradients", "numba"), ("pytorch", "torch")],
)
def test_the_code_in_the_docs(page, package, tmp_path, monkeypatch):
    pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    run_examples((ROOT / "docs" / f"{page}.md").read_text("utf-8"))
