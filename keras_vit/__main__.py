"""Lets `python -m keras_vit` stand in for the `keras-vit` command."""

from keras_vit.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
