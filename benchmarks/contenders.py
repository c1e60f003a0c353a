"""One contender of speed.py, in a process of its own. It times a batch for each line of input."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import for_transformers

Step = Callable[[], Any]
SMALL = {"image_size": 32, "patch_size": 4, "hidden_dim": 48, "num_layers": 4, "num_heads": 4}


def keras_step(model: Any, images: np.ndarray, trains: bool) -> Step:
    """Keras returns NumPy values, so a step has ended when it returns."""
    labels = np.arange(len(images)) % 10
    if trains:
        return lambda: model.train_on_batch(images, labels)
    return lambda: model.predict_on_batch(images)


def ours(
    images: np.ndarray, trains: bool, gpu: bool, preset: str, compiled: bool = False, **changes: Any
) -> Step:
    """ViT-B/16 with the default `compile()`, or the width-48 CIFAR model on small images."""
    from keras_vit import ViT

    if images.shape[1] == 32:
        model = ViT(num_classes=10, **SMALL)
    else:
        changes = {"dtype": "mixed_bfloat16" if gpu else None} | changes
        model = ViT.from_preset(preset, not gpu, image_size=images.shape[1], **changes)
    model.compile(jit_compile=compiled or "auto")
    return keras_step(model, images, trains)


def exported(images: np.ndarray, trains: bool, gpu: bool, file: str, **options: Any) -> Step:
    """One of the files of exports.py, in OpenVINO or as `export.load` would run it."""
    from exports import runner

    run = runner(file, **options)
    return lambda: run(images.astype("float32"))


def hub(images: np.ndarray, trains: bool, gpu: bool) -> Step:
    """KerasHub's ViT-B/16, with random weights."""
    import keras
    import keras_hub

    backbone = keras_hub.models.ViTBackbone((224, 224, 3), 16, 12, 12, 768, 3072)
    model = keras_hub.models.ViTImageClassifier(backbone, num_classes=1000)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-4), loss)
    return keras_step(model, (images / 127.5 - 1).astype("float32"), trains)


def torch_step(
    model: Any, forward: Any, images: np.ndarray, trains: bool, gpu: bool, half: bool = False
) -> Step:
    """The usual PyTorch loop, with its fastest AdamW. Like Keras, it starts from host memory."""
    import torch

    device = "cuda" if gpu else "cpu"
    model.to(device).train(trains)
    labels = torch.arange(len(images), device=device) % 10
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def logits() -> Any:
        pixels = torch.from_numpy(images).to(device).permute(0, 3, 1, 2).contiguous()
        with torch.autocast(device, torch.bfloat16, enabled=gpu or half):
            return forward(pixels / 127.5 - 1).float()

    def train() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return train if trains else torch.inference_mode()(lambda: logits().cpu().numpy())


def transformers(
    images: np.ndarray, trains: bool, gpu: bool, preset: str, half: bool = False
) -> Step:
    """transformers' ViT-B/16. In bfloat16, it trains under autocast and infers on cast weights."""
    from transformers import ViTConfig, ViTForImageClassification

    if gpu:
        model = ViTForImageClassification(ViTConfig(num_labels=1000))
    else:
        model = ViTForImageClassification.from_pretrained(for_transformers(preset))
    model = model.bfloat16() if half and not trains else model
    options = {"interpolate_pos_encoding": images.shape[1] != 224}
    return torch_step(
        model, lambda x: model(x, **options).logits, images, trains, gpu, half and trains
    )


def timm(images: np.ndarray, trains: bool, gpu: bool, compiled: bool = False) -> Step:
    """timm's ViT-B/16, with random weights."""
    import timm
    import torch

    model = timm.create_model("vit_base_patch16_224")
    return torch_step(model, torch.compile(model) if compiled else model, images, trains, gpu)


def main() -> None:
    """Warms up, reports a logit, and then reports a rate and the peak memory when asked."""
    library, size, options = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
    answers, sys.stdout, step = sys.stdout, sys.stderr, None
    for line in sys.stdin:
        if line.strip():  # A new batch size.
            shape = (int(line), size, size, 3)
            images = np.random.default_rng(0).integers(0, 256, shape, dtype="uint8")
            step = globals()[library](images, **options)
            step()
            print(json.dumps(float(np.ravel(step())[0])), file=answers, flush=True)
            continue
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < 0.5:
            step()
            count += len(images)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([count / (time.perf_counter() - start), peak]), file=answers, flush=True)


if __name__ == "__main__":
    main()
