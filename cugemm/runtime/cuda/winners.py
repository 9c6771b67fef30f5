"""The tiles that `cugemm sweep` measured as fastest, kept for each kind of GPU."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from cugemm.files import atomic_write, cache_folder
from cugemm.kernels.cuda.gpu import Gpu
from cugemm.kernels.cuda.tiles import Shape, Tile


def path_for(gpu: Gpu) -> Path:
    name = re.sub(r"\W+", "-", gpu.name).strip("-")
    return cache_folder() / "tiles" / f"{name}-sm{gpu.capability}-{gpu.multiprocessors}.json"


def load(gpu: Gpu) -> dict[str, str]:
    """Tile names by `repr` of their shape. Nothing in it is trusted: a name only picks a tile."""
    try:
        found = json.loads(path_for(gpu).read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def save(gpu: Gpu, tiles: Mapping[Shape, Tile]) -> Path:
    merged = load(gpu) | {repr(shape): str(tile) for shape, tile in tiles.items()}
    with atomic_write(path_for(gpu)) as file:
        file.write(json.dumps(merged, indent=1).encode())
    return path_for(gpu)
