"""Times a student against its teacher, in turns, each at its own size and in batches of 32.

KERAS_BACKEND=jax python benchmarks/student.py TEACHER STUDENT
"""

import argparse
import statistics

import keras

from keras_vit import ViT
from keras_vit.training.distillation.teacher import images_per_second


def main() -> None:
    """Prints the median of five rounds, in each precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, help="the folders of the teacher and of the student")
    runs = parser.parse_args().runs
    for dtype in ("float32", "mixed_bfloat16"):
        models = [ViT.from_preset(run, dtype=dtype) for run in runs]
        rounds = [[images_per_second(model, 32, repeats=1) for model in models] for _ in range(5)]
        teacher, student = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{keras.config.backend()}, {dtype}: {teacher:.0f} and {student:.0f} images a second, "
            f"{student / teacher:.1f} times"
        )


if __name__ == "__main__":
    main()
