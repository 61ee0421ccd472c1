"""Random chains of view operations, each mirrored on a NumPy array."""

import math

import numpy as np


def factors(rng, count, rank):
    """A random shape with `count` elements."""
    shape = []
    for _ in range(rank - 1):
        shape.append(int(rng.choice([d for d in range(1, count + 1) if count % d == 0] or [0])))
        count //= shape[-1] or 1
    return [*shape, count]


def _index(rng, size):
    if size and rng.random() < 0.15:
        return int(rng.integers(-size, size))
    step = int(rng.choice([1, 1, 1, 2, 3, -1, -2]))
    if rng.random() < 0.6:
        return slice(None, None, step)
    start, stop = sorted(map(int, rng.integers(0, size + 2, 2)), reverse=step < 0)
    return slice(start, stop, step)


def step(rng, array):
    """(a function of a view, what NumPy gives for it)"""
    order = [int(dim) for dim in rng.permutation(array.ndim)]
    match rng.choice(["permute", "reshape", "collapse", "index", "index", "broadcast"]):
        case "permute":
            return lambda view: view.permute(order), array.transpose(order)
        case "reshape":
            shape = factors(rng, array.size, rng.integers(1, 5))
            return lambda view: view.reshape(shape), array.reshape(shape)
        case "collapse":
            cuts = sorted(rng.integers(0, array.ndim + 1, 2))
            groups = [[int(dim) for dim in group] for group in np.split(order, cuts)]
            shape = [math.prod(array.shape[dim] for dim in group) for group in groups]
            return lambda view: view.collapse(groups), array.transpose(order).reshape(shape)
        case "index":
            key = [_index(rng, size) for size in array.shape]
            first = rng.integers(0, len(key) + 1)
            key[first : first + 1] = [...]
            key.insert(rng.integers(0, len(key) + 1), None)
            return lambda view: view[tuple(key)], array[tuple(key)]
    shape = [2, *(3 if size == 1 else size for size in array.shape)]
    return lambda view: view.broadcast(shape), np.broadcast_to(array, shape)
