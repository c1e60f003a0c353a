"""The tables of variants. A record accepts any name that its table has.

Each table is filled where its entries are written, which the comment beside it names.
"""

from typing import Any

ACTIVATIONS: dict[str, Any] = {}  # layers/block.py
MLPS: dict[str, Any] = {}  # layers/block.py, layers/gated.py and layers/locality.py
POSITIONS: dict[str, Any] = {}  # layers/positions.py and layers/rotary.py
POOLINGS: dict[str, Any] = {}  # layers/readout.py
