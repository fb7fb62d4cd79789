"""PyTorch modules that users saved open in every later release."""

import io
import pickletools
import zipfile

import pytest
from support import TESTS

torch = pytest.importorskip("torch")
import stored_models  # noqa: E402

import fastequi.torch  # noqa: E402


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    file.seek(0)
    return file


@pytest.mark.parametrize("file", stored_models.FILES)
def test_stored_models_and_state_dicts_open(file):
    x, entries = torch.load(TESTS / "data" / file, weights_only=False)
    fresh = stored_models.FILES[file]()
    assert entries.keys() == fresh.keys()
    for name, (model, state, expected) in entries.items():
        fresh[name].load_state_dict(state)
        assert repr(model) == repr(fresh[name])
        for twin in (model, fresh[name], torch.load(saved(model), weights_only=False)):
            torch.testing.assert_close(twin(stored_models.input_for(name, x)), expected, msg=name)


def test_a_pickle_holds_only_public_names():
    models = [make() for make in stored_models.FILES.values()]
    data = zipfile.ZipFile(saved(models)).read("archive/data.pkl")
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    ours = {name for name in names if "fastequi" in name}
    assert ours and ours <= {f"fastequi.torch {name}" for name in fastequi.torch.__all__}


class Doubled(fastequi.torch.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("mode", [None, "circular"])
def test_a_subclass_of_the_module_stays_one(mode):
    layer, x = Doubled(1, 1, 3, padding=1), torch.randn(1, 1, 4, 4)
    layer = fastequi.torch.convert(layer, mode) if mode else layer
    twin = torch.load(saved(layer), weights_only=False)
    assert isinstance(twin, Doubled) and torch.equal(twin(x), layer(x))
