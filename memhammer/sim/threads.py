"""The threads of some workgroups, as rows of arrays."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from memhammer.errors import SimulationError
from memhammer.sim.values import Array, Mask


class Threads:
    """Each workgroup is padded to whole waves, with lanes that never run."""

    def __init__(
        self, kernel: str, grid: Sequence[int], block: Sequence[int], wave: int, groups: range
    ) -> None:
        self.kernel, self.wave_size, self.groups = kernel, wave, len(groups)
        count = int(np.prod(block))
        self.per_group = -(-count // wave) * wave
        self.group, member = np.divmod(np.arange(self.groups * self.per_group), self.per_group)
        self.present: Mask = member < count
        self.wave, self.lane = np.divmod(member, wave)
        self.group_number = self.group + groups.start
        self.indices: dict[str, Array] = {}
        for prefix, number, sizes in (
            ("blockIdx", self.group_number, grid),
            ("threadIdx", member, block),
        ):
            rest = number
            for axis, size in zip("xyz", sizes, strict=True):
                rest, self.indices[f"{prefix}.{axis}"] = np.divmod(rest, size)

    def waves(self, first: int, end: int) -> Threads:
        """Only these waves of each workgroup."""
        part, kept = copy.copy(self), (first <= self.wave) & (self.wave < end)
        for name in ("group", "present", "wave", "lane", "group_number"):
            setattr(part, name, getattr(self, name)[kept])
        part.indices = {name: index[kept] for name, index in self.indices.items()}
        part.per_group = (end - first) * self.wave_size
        return part

    def __len__(self) -> int:
        return len(self.group)

    def spread(self, value: Array) -> Array:
        return np.broadcast_to(value, (len(self), *value.shape[1:]))

    def by_wave(self, value: Array) -> Array:
        return self.spread(value).reshape(-1, self.wave_size, *value.shape[1:])

    def fault(self, row: int, what: str) -> SimulationError:
        thread, group = (
            tuple(int(self.indices[f"{prefix}.{axis}"][row]) for axis in "xyz")
            for prefix in ("threadIdx", "blockIdx")
        )
        who = f"thread {thread} (wave {self.wave[row]}, lane {self.lane[row]}) of workgroup {group}"
        return SimulationError(f"{what}, by {who} in kernel '{self.kernel}'")

    def check_together(self, mask: Mask, size: int, what: str) -> Mask:
        """Which runs of `size` threads are active; each must be so wholly or not at all."""
        active = mask.reshape(-1, size).any(1)
        missing = np.repeat(active, size) & self.present & ~mask
        if missing.any():
            raise self.fault(int(missing.argmax()), f"{what}: it is skipped")
        return np.asarray(active)
