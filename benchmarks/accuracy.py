"""The top-1 accuracy of each shortcut of speed.py, on photos named INDEX_anything.jpg.

python benchmarks/accuracy.py FOLDER [VARIANT...]
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from keras_vit import ViT, export

VARIANTS = {
    "exact": {},
    "merging": {"merge_tokens": 13},
    "int8": {"int8": True},
    **{f"int8_merging_{n}": {"int8": True, "merge_tokens": n} for n in (13, 15, 16)},
}


def predictor(options: dict[str, int]) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from a batch to its logits. int8 runs in ONNX Runtime."""
    if "int8" not in options:
        return ViT.from_preset("vit_b16", **options).predict_on_batch
    with tempfile.TemporaryDirectory() as folder:
        exported = export.save("vit_b16", f"{folder}/a.onnx", **options)
        print(f"The export's error on made-up images is {exported.error:.1%}.")
        session = onnxruntime.InferenceSession(exported.path)
    return lambda images: session.run(None, {"images": images})[0]


def main() -> None:
    """Measures the chosen variants, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), help=", ".join(VARIANTS))
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jpg"))
    labels = np.array([int(path.name.split("_")[0]) for path in paths])
    photos = [Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR) for path in paths]
    batches = np.split(np.stack(photos).astype("float32"), range(8, len(paths), 8))
    for name in arguments.variants:
        logits = np.concatenate(list(map(predictor(VARIANTS[name]), batches)))
        print(f"{name:16}{np.mean(logits.argmax(axis=1) == labels):.3f}", flush=True)


if __name__ == "__main__":
    main()
