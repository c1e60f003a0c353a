"""Times this package and its peers in turns, on the same input, and prints their ratios.

python benchmarks/speed.py [TABLE...] [--files FOLDER] [--keras-hub PYTHON] [--gpu]
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from common import BACKENDS, cpu_features, describe_machine, ratio, report, take_turns

FLOPS = 2 * 17.56e9  # One image through ViT-B/16 with every token. Training is three times that.
PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312, "L4": 121}  # NVIDIA's, dense bfloat16.
PEERS = ("peer", "timm", "transformers")  # How their names start.
WITH_WEIGHTS = ("ours", "transformers")  # The contenders that load the same checkpoint.
SHAPES = {"narrow_training": (32, 128), "single": (224, 1), "merging_at_448": (448, 2)}


@dataclasses.dataclass
class Contender:
    """A function of contenders.py, with its backend and its options."""

    library: str
    backend: str = "torch"
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def tables(
    gpu: bool, with_hub: bool, backends: list[str], files: Path
) -> dict[str, list[dict[str, Contender]]]:
    """Each table's groups. A group is in memory together, and is held to its fastest peer."""
    peer = {"transformers": Contender("transformers")}
    if gpu:
        group = {
            "timm, compiled": Contender("timm", options={"compiled": True}),
            "timm": Contender("timm"),
            **peer,
            "keras_vit, jax": Contender("ours", "jax"),
            "keras_vit, torch": Contender("ours"),
            "keras_vit, torch, compiled": Contender("ours", options={"compiled": True}),
        }
        return {"inference": [group], "training": [group]}

    def on(*backends: str) -> dict[str, Contender]:
        libraries = {"keras_vit": "ours", **({"keras-hub": "hub"} if with_hub else {})}
        return {f"{k}, {b}": Contender(v, b) for b in backends for k, v in libraries.items()}

    def with_each(name: str, **options: Any) -> dict[str, Contender]:
        return {f"{name}, {b}": Contender("ours", b, options) for b in backends}

    def file(name: str, **options: Any) -> Contender:
        return Contender("exported", "jax", {"file": str(files / name), **options})

    # Without its instructions bfloat16 is many times slower, and "auto" means float32.
    half, auto = {}, {}
    if {"avx512_bf16", "amx_bf16", "bf16"} & set(cpu_features()):
        half = {"transformers, bfloat16": Contender("transformers", options={"half": True})}
        auto = with_each("auto", dtype="auto")
    cheap = with_each("LoRA, gentle", dtype="auto", merge_tokens="gentle", lora_rank=8)
    exports = {
        "peer, OpenVINO, int8": file("peer_int8.xml"),
        "peer, OpenVINO": file("peer_float.xml"),
        "peer, ONNX Runtime, int8": file("peer_dynamic.onnx"),
        "ONNX, auto": file("float.onnx"),
        **{
            f"{name}, {runtime}": file(f"{name}.onnx", runtime=runtime)
            for name in ("int8", "int8_gentle")
            for runtime in ("openvino", "onnxruntime")
        },
    }
    merging = {
        f"merge_tokens={setting}": Contender(
            "ours", backends[-1], {"dtype": "auto", "merge_tokens": setting}
        )
        for setting in (0, "gentle")
    }
    return {
        "inference": [half | peer | auto | on(*backends)],
        "single": [half | peer | auto | on(*backends)],
        "exports": [exports],
        "merging": [merging],
        "merging_at_448": [merging],
        "training": [(half | auto) if half else (peer | on(*backends))],
        "float32_training": [peer | on(*backends)],
        "cheap_training": [(half or peer) | cheap],
        "narrow_training": [{f"keras_vit, {b}": Contender("ours", b) for b in BACKENDS[::-1]}],
    }


def ask(worker: subprocess.Popen[str], line: object = "") -> Any:
    """Sends a worker a line, and returns its answer."""
    print(line, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or sys.exit(f"{worker.args} failed."))


def compare(table: str, group: dict[str, Contender], arguments: argparse.Namespace) -> None:
    """Starts a process for each contender, since Keras has one backend in a process."""
    size, batch = SHAPES.get(table, (224, 8))
    batch = arguments.batch_size or (128 if arguments.gpu else batch)
    shared = {"trains": table.endswith("training"), "gpu": arguments.gpu}
    hidden = {} if arguments.gpu else {"CUDA_VISIBLE_DEVICES": ""}
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    rates, logits, peaks = {}, [], {}

    def rate(name: str, worker: subprocess.Popen[str]) -> float:
        time.sleep(0.3)  # The last worker's threads spin for a moment before they sleep.
        found, peaks[name] = ask(worker)
        return found

    with contextlib.ExitStack() as stack:
        for name, entry in group.items():
            python = arguments.keras_hub if entry.library == "hub" else sys.executable
            script, options = Path(__file__).with_name("contenders.py"), shared | entry.options
            chosen = {"preset": arguments.preset} if entry.library in WITH_WEIGHTS else {}
            worker = subprocess.Popen(
                [python, script, entry.library, str(size), json.dumps(options | chosen)],
                env=os.environ | hidden | quiet | {"KERAS_BACKEND": entry.backend},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            logit = ask(stack.enter_context(worker), batch)
            if entry.library in WITH_WEIGHTS and not any(options.values()):
                logits.append(logit)
            rates[name] = functools.partial(rate, name, worker)
        if logits and max(logits) - min(logits) > 1e-3:
            sys.exit(f"The exact contenders do not compute the same logits: {logits}")
        measured = take_turns(rates, arguments.rounds)

    print(f"\n{table}, batch {batch}")
    if arguments.gpu:
        scale = FLOPS * (3 if shared["trains"] else 1) / (arguments.peak_tflops * 1e12)
        notes = {
            name: f"{statistics.median(v) * scale:.1%} of peak" for name, v in measured.items()
        }
    else:
        notes = {name: f"{peak / 1e9:.2f} GB" for name, peak in peaks.items()}
    peers = [name for name in group if name.startswith(PEERS)] or [next(iter(group))]
    report(measured, max(peers, key=lambda name: statistics.median(measured[name])), notes)
    pairs = [
        (name, name.replace("keras_vit", "keras-hub")) for name in group if "keras_vit" in name
    ]
    for name, peer in pairs:
        if name in measured and peer in measured:
            print(f"{name}: {ratio(measured[name], measured[peer])} times {peer}", flush=True)


def main() -> None:
    """Runs the chosen tables, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=", ".join(tables(False, False, ["jax"], Path())))
    parser.add_argument("--keras-hub", metavar="PYTHON", help="one with keras-hub and Keras 3.15.1")
    parser.add_argument("--files", type=Path, default=Path(), help="what exports.py wrote")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--gpu", action="store_true", help="bfloat16 on a GPU, beside timm")
    parser.add_argument("--peak-tflops", type=float, help="of a GPU that is not known")
    parser.add_argument("--preset", default="vit_b16", help="or a folder that transformers saved")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    known = tables(arguments.gpu, bool(arguments.keras_hub), arguments.backends, arguments.files)
    if unknown := set(arguments.tables) - known.keys():
        parser.error(f"{unknown} is not among {list(known)}")

    describe_machine(
        "keras", "jax", "torch", "transformers", "timm" if arguments.gpu else "tensorflow"
    )
    if arguments.gpu:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        print(name := subprocess.check_output(query, text=True).splitlines()[0])
        listed = (
            peak for model, peak in PEAK_TFLOPS.items() if model in name.replace("-", " ").split()
        )
        arguments.peak_tflops = arguments.peak_tflops or next(listed, None)
        if not arguments.peak_tflops:
            parser.error("this GPU needs --peak-tflops")
    for table in arguments.tables or known:
        for group in known[table]:
            compare(table, group, arguments)


if __name__ == "__main__":
    main()
