"""The paper's equations in NumPy, written without regard to speed or to the package's code."""

import numpy as np
from scipy import ndimage, special


def norm(x, w, name):
    scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return scaled * w[f"{name}/gamma"] + w[f"{name}/beta"]


def dense(x, w, name):
    change = w[f"{name}_lora/down"] @ w[f"{name}_lora/up"] if f"{name}_lora/up" in w else 0
    return x @ (w[f"{name}/kernel"] + change) + w.get(f"{name}/bias", 0)


def patches(image, size):
    rows, columns = (range(0, side, size) for side in image.shape[:2])
    return np.array([image[y : y + size, x : x + size].ravel() for y in rows for x in columns])


def attention(x, w, name, heads, maps, nudges, sizes):
    outputs = []
    parts = (np.split(dense(x, w, f"{name}/{p}"), heads, -1) for p in ("query", "key", "value"))
    for q, k, v in zip(*parts, strict=True):
        logits = q @ k.T
        if (table := w.get(f"{name}/relative/table")) is not None:
            for i, j in np.ndindex(logits.shape):
                logits[i, j] += q[i] @ table[i - j + len(x) - 1]
        maps.append(special.softmax(logits / np.sqrt(q.shape[1]) + np.log(sizes), axis=1))
        outputs.append((maps[-1] + (0 if nudges is None else nudges[len(maps) - 1])) @ v)
    return dense(np.concatenate(outputs, axis=1), w, f"{name}/combine")


def mlp(x, w, name, grid):
    if f"{name}/kernel" not in w:
        hidden = dense(x, w, f"{name}/expand")
        return dense(hidden * special.ndtr(hidden), w, f"{name}/project")

    def hard_swish(v):
        return v * np.clip(v + 3, 0, 6) / 6

    first = len(x) - grid[0] * grid[1]
    maps = hard_swish(dense(x[first:], w, f"{name}/expand")).reshape(*grid, -1)
    filters = w[f"{name}/kernel"].reshape(3, 3, -1)
    for c in range(maps.shape[-1]):
        maps[..., c] = ndimage.correlate(maps[..., c], filters[..., c], mode="constant")
    mixed = dense(hard_swish(maps).reshape(len(x) - first, -1), w, f"{name}/project")
    return np.concatenate([np.zeros_like(x[:first]), mixed])


def merged(z, sizes, keys, count, has_token):
    """Bipartite soft matching, one pair at a time."""
    keys = keys / np.linalg.norm(keys, axis=1, keepdims=True)
    a, b = list(range(0, len(z), 2)), list(range(1, len(z), 2))
    pairs = [max((keys[i] @ keys[j], i, j) for j in b) for i in a[has_token:]]
    sums, sizes = z * sizes[:, None], sizes.copy()
    for _, i, j in sorted(pairs, reverse=True)[: min(count, (len(z) - has_token) // 2)]:
        sums[j], sizes[j] = sums[j] + sums[i], sizes[j] + sizes[i]
        a.remove(i)
    return (sums / sizes[:, None])[a + b], sizes[a + b]


def positions(kind, w, name, grid, width, class_token):
    if kind == "1d":
        return w[f"{name}/table"]
    rows = [np.zeros(width)] if class_token else []
    omega = np.array([10000 ** (-k / (width / 4 - 1)) for k in range(width // 4)])
    for y, x in np.ndindex(grid):
        if kind == "2d":
            rows.append(np.concatenate([w[f"{name}/x_table"][x], w[f"{name}/y_table"][y]]))
        elif kind == "sincos":
            rows.append(np.concatenate([f(p * omega) for p in (x, y) for f in (np.sin, np.cos)]))
        else:
            rows.append(np.zeros(width))
    return np.array(rows)


def block_outputs(image, w, config, maps=None, nudges=None):
    """The tokens after each block. Each head's weights join `maps`, and get `nudges` added."""
    return _blocks(image, w, config, maps, nudges)[0]


def _blocks(image, w, config, maps, nudges):
    maps = [] if maps is None else maps
    size, has_token = config.patch_size, config.pooling == "token"
    grid = (image.shape[0] // size, image.shape[1] // size)
    z = dense(patches(image / 127.5 - 1, size), w, "embedding/projection")
    if has_token:
        z = np.concatenate([w["embedding/class_token"][None], z])
    outputs, sizes = [], np.ones(len(z))
    for i in range(config.num_layers):
        table = {
            "once": None if i else "embedding/positions",
            "each_block": f"positions_{i}",
            "shared": "positions_0",
        }[config.position_placement]
        if table:
            z = z + positions(config.positions, w, table, grid, z.shape[1], has_token)
        b = f"block_{i}"
        x = norm(z, w, f"{b}/attention_norm")
        change = attention(x, w, f"{b}/attention", config.num_heads, maps, nudges, sizes)
        z = z + change * w.get(f"{b}/attention_branch/scale", 1)
        counts = config.merge_tokens
        if count := counts[i] if isinstance(counts, tuple) else counts:
            keys = np.mean(np.split(dense(x, w, f"{b}/attention/key"), config.num_heads, -1), 0)
            z, sizes = merged(z, sizes, keys, count, has_token)
        change = mlp(norm(z, w, f"{b}/mlp_norm"), w, f"{b}/mlp", grid)
        z = z + change * w.get(f"{b}/mlp_branch/scale", 1)
        outputs.append(z)
    return outputs, sizes


def features(image, w, config, nudges=None):
    outputs, sizes = _blocks(image, w, config, None, nudges)
    z = norm(outputs[-1], w, "norm")
    return z[0] if config.pooling == "token" else np.average(z, axis=0, weights=sizes)


def logits(images, w, config):
    y = np.array([features(image, w, config) for image in images])
    if "pre_logits/kernel" in w:
        y = np.tanh(dense(y, w, "pre_logits"))
    return dense(y, w, "head")
