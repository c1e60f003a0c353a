import re
import zipfile

import ml_dtypes
import numpy as np
import pytest

from keras_vit import ViT
from tests import reference
from tests.helpers import ROOT, arrays, close, numpy, pixels

FILES = ROOT / "tests/checkpoints/files"
EXPECTED = np.load(FILES / "google_vit.expected.npz")
POSITIONS = "Transformer/posembed_input/pos_embedding"


def tensors(name="google_vit"):
    return dict(np.load(FILES / f"{name}.npz"))


def load(tmp_path, contents, **overrides):
    np.savez(tmp_path / "model.npz", **contents)
    return ViT.from_preset(tmp_path / "model.npz", **overrides)


def big_vision(contents):
    renamed = {}
    for name, value in contents.items():
        name = name.replace("Attention_1", "Attention_0").replace("LayerNorm_2", "LayerNorm_1")
        renamed[name.replace("MlpBlock_3", "MlpBlock_0")] = value
    table = renamed.pop(POSITIONS)
    if "cls" in renamed:  # There the class token joins after the positions are added.
        renamed["cls"], table = renamed["cls"] + table[:, :1], table[:, 1:]
    return renamed | {"pos_embedding": table}


def scanned(contents):
    stacks = {}
    for name in sorted(contents):
        stacks.setdefault(re.sub(r"encoderblock_\d+", "encoderblock", name), []).append(
            contents[name]
        )
    return {k: np.stack(v) if "encoderblock" in k else v[0] for k, v in stacks.items()}


def prefixed(prefix, contents):
    return {prefix + name: value for name, value in contents.items()} | {"opt/state/step": 5}


@pytest.mark.parametrize(
    "name", ["google_vit", "google_gap", "google_hybrid", "google_root_hybrid"]
)
def test_logits_match_the_authors(name):
    expected = np.load(FILES / f"{name}.expected.npz")
    model = ViT.from_preset(FILES / f"{name}.npz")
    close(model.predict_on_batch(expected["images"]), expected["logits"], 1e-4)


@pytest.mark.parametrize("overrides", [{"image_size": 48}, {"variable_size": True}])
def test_resized_logits_match_the_authors(overrides):
    model = ViT.from_preset(FILES / "google_vit.npz", **overrides)
    close(model.predict_on_batch(EXPECTED["larger_images"]), EXPECTED["larger_logits"], 1e-4)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda t: prefixed("opt/target/", t),
        lambda t: prefixed("params/img/", big_vision(t)),
        lambda t: prefixed("params/", scanned(big_vision(t))),
    ],
    ids=["training_state", "big_vision", "scanned"],
)
@pytest.mark.any_backend
def test_other_layouts_give_the_same_logits(rewrite, tmp_path):
    close(load(tmp_path, rewrite(tensors()))(EXPECTED["images"]), EXPECTED["logits"], 1e-4)


@pytest.mark.any_backend
class TestReading:
    def test_void_arrays_are_bfloat16(self, tmp_path):
        halves = {name: value.astype(ml_dtypes.bfloat16) for name, value in tensors().items()}
        model = load(tmp_path, {name: value.view("V2") for name, value in halves.items()})
        close(arrays(model)["head/kernel"], halves["head/kernel"].astype("float64"), 0)

    def test_no_positions_means_sine_cosine(self, tmp_path):
        contents = big_vision(tensors("google_gap"))
        del contents["pos_embedding"]
        model, images = load(tmp_path, contents, image_size=16, activation="gelu"), pixels()
        assert model.config.positions == "sincos"
        close(model(images), reference.logits(images, arrays(model), model.config), 1e-4)

    def test_flat_group_norms_and_other_shapes(self, tmp_path):
        contents = {k: v.ravel() if "gn" in k else v for k, v in tensors("google_hybrid").items()}
        expected = np.load(FILES / "google_hybrid.expected.npz")
        close(load(tmp_path, contents)(expected["images"]), expected["logits"], 1e-4)
        smaller = {k: v for k, v in contents.items() if not re.search("unit2|block_1|^head", k)}
        model = load(tmp_path, smaller)
        assert (model.config.stem.depths, model.config.num_layers) == ((1, 1), 1)
        assert numpy(model(expected["images"])).shape == (2, 32)

    def test_a_grid_that_is_not_square_needs_its_size(self, tmp_path):
        contents = tensors()
        contents[POSITIONS] = contents[POSITIONS][:, :13]
        with pytest.raises(ValueError, match="13 entries.*image_size="):
            load(tmp_path, contents)
        model = load(tmp_path, contents, image_size=(24, 32))
        close(arrays(model)["embedding/positions/table"], contents[POSITIONS][0], 0)

    @pytest.mark.parametrize(
        "name", [name for name in tensors() if "block_1" not in name and name != "cls"]
    )
    def test_each_missing_tensor_is_named(self, name, tmp_path):
        contents = {key: value for key, value in tensors().items() if key != name}
        with pytest.raises(ValueError, match=f"'{name}' is missing"):
            load(tmp_path, contents)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"extra/kernel": np.ones(3)}, "does not use: extra/kernel"),
            ({"head/bias": np.ones(4)}, r"'head/bias'.*\(4,\).*\(5,\)"),
            ({"embedding/kernel": np.ones((8, 8))}, "'embedding/kernel'.*not 4 axes"),
            ({"MAPHead_0/probe": np.ones(3)}, "unsupported variant.*MAPHead"),
            ({"cls": np.array([{}], object)}, "'cls'.*is a pickle"),
        ],
    )
    def test_bad_tensors_are_named(self, change, message, tmp_path):
        with pytest.raises(ValueError, match=message):
            load(tmp_path, tensors() | change)

    def test_a_truncated_file_is_named(self, tmp_path):
        (tmp_path / "cut.npz").write_bytes((FILES / "google_vit.npz").read_bytes()[:50_000])
        with pytest.raises(ValueError, match="cut.npz is truncated"):
            ViT.from_preset(tmp_path / "cut.npz")

    def test_a_header_that_claims_too_much_allocates_nothing(self, tmp_path):
        with (
            zipfile.ZipFile(tmp_path / "big.npz", "w") as archive,
            archive.open("cls.npy", "w") as f,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
            np.lib.format.write_array_header_1_0(f, header)
        with pytest.raises(ValueError, match="'cls' has too few bytes"):
            ViT.from_preset(tmp_path / "big.npz")


@pytest.mark.any_backend
def test_only_a_published_files_name_makes_1000_classes_imagenets(tmp_path):
    tensors = dict(np.load(FILES / "google_vit.npz"))
    width = len(tensors["head/kernel"])
    tensors |= {"head/kernel": np.zeros((width, 1000)), "head/bias": np.zeros(1000)}
    names = {"R50+ViT-B_16": True, "S_16-i21k--imagenet2012-res_224": True, "beetles": False}
    for name, is_named in names.items():
        np.savez(tmp_path / f"{name}.npz", **tensors)
        assert bool(ViT.from_preset(tmp_path / f"{name}.npz", False).class_names) == is_named
