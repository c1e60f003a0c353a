"""Writes our ONNX files and the peer's, and measures how often each gives the exact model's answer.

python benchmarks/exports.py PHOTOS FILES [NAME...]

PHOTOS are named INDEX_anything.jpg, and every tenth calibrates. speed.py then times the FILES.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import for_transformers
from PIL import Image

from keras_vit import ViT, export
from keras_vit.export import libraries, quantize, runtimes

Runner = Callable[[np.ndarray], np.ndarray]
OURS = {
    "float": {},
    "int8": {"int8": True},
    "int8_gentle": {"int8": True, "merge_tokens": "gentle"},
}
PEERS = {
    "peer_float": "peer_float.xml",
    "peer_int8": "peer_int8.xml",
    "peer_dynamic": "peer_dynamic.onnx",
}
IN_KERAS = {"exact": {}, "auto": {"dtype": "auto"}, "gentle": {"merge_tokens": "gentle"}}


def write_peer(preset: str, path: Path, calibration: np.ndarray | None) -> None:
    """Converts transformers' model for OpenVINO, and quantises it with NNCF given images.

    An .onnx file gets ONNX Runtime's dynamic int8 instead, which is the fastest without VNNI.
    """
    import torch
    from transformers import ViTForImageClassification

    class FromPixels(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.vit = ViTForImageClassification.from_pretrained(for_transformers(preset))

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.vit(images.permute(0, 3, 1, 2) / 127.5 - 1).logits

    if path.suffix == ".onnx":
        names = {"input_names": ["images"], "output_names": ["logits"]}
        axes = {"dynamic_axes": {"images": [0], "logits": [0]}, "dynamo": False}
        torch.onnx.export(FromPixels().eval(), torch.zeros(2, 224, 224, 3), path, **names, **axes)
        quantize.dynamically(path, keeps_head=False)
        return
    openvino, nncf = libraries.load("openvino"), libraries.load("nncf")
    example = {"example_input": torch.zeros(2, 224, 224, 3), "input": [-1, 224, 224, 3]}
    model = openvino.convert_model(FromPixels().eval(), **example)
    if calibration is not None:
        smoothing = nncf.AdvancedSmoothQuantParameters(matmul=0.15)
        model = nncf.quantize(
            model,
            nncf.Dataset(list(calibration[:, None])),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(calibration),
            advanced_parameters=nncf.AdvancedQuantizationParameters(smooth_quant_alphas=smoothing),
        )
    model.outputs[0].set_names({"logits"})
    model.inputs[0].set_names({"images"})
    openvino.save_model(model, path, compress_to_fp16=False)


def runner(file: str, dtype: str = "auto", runtime: str | None = None) -> Runner:
    """Opens a file of ours as a user would, and the peer's in its own runtime."""
    if runtime == "onnxruntime" or file.endswith(PEERS["peer_dynamic"]):
        return runtimes.onnx_runtime(Path(file), "logits")
    if runtime == "openvino" or file.endswith(".xml"):
        return runtimes.openvino(Path(file), "logits", is_exact=dtype == "float32")
    return export.load(file, dtype=dtype)


def made(name: str, preset: str, folder: Path, calibration: np.ndarray) -> Any:
    """Returns a variant as a function of a batch, and writes its file first if it has one."""
    if name in IN_KERAS:
        return ViT.from_preset(preset, **IN_KERAS[name]).predict_on_batch
    if name in OURS:
        path = folder / f"{name}.onnx"
        images = calibration if "int8" in name else None
        export.save(preset, path, **OURS[name], images=images)
    else:
        write_peer(preset, path := folder / PEERS[name], calibration if "int8" in name else None)
    return runner(str(path))


def main() -> None:
    """Measures the chosen variants, or all of them."""
    known = [*IN_KERAS, *OURS, *PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("files", type=Path)
    parser.add_argument("names", nargs="*", default=known, help=", ".join(known))
    parser.add_argument("--preset", default="vit_b16", help="or a folder that transformers saved")
    arguments = parser.parse_args()
    arguments.files.mkdir(parents=True, exist_ok=True)
    paths = sorted(arguments.photos.glob("*.jpg"))
    labels = np.array([int(path.name.split("_")[0]) for path in paths])
    photos = [Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR) for path in paths]
    pixels = np.stack(photos).astype("float32")

    def answers(name: str) -> np.ndarray:
        batches = np.split(pixels, range(10, len(pixels), 10))
        run = made(name, arguments.preset, arguments.files, pixels[::10])
        return np.concatenate([np.argmax(run(batch), axis=1) for batch in batches])

    if not (kept := arguments.files / "exact.npy").exists():
        np.save(kept, answers("exact"))
    exact = np.load(kept)
    print(f"{'':16}{'agreement':>10}{'top-1':>8}")
    for name in arguments.names:
        found = exact if name == "exact" else answers(name)
        print(
            f"{name:16}{np.mean(found == exact):10.3f}{np.mean(found == labels):8.3f}", flush=True
        )


if __name__ == "__main__":
    main()
