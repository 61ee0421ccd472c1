"""A compiled kernel, ready to launch."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from typing import Any, Protocol

from memhammer.runtime import gpu, tensors
from memhammer.runtime.signature import Geometry, Signature, check_addresses, scalar


class Image(Protocol):
    """A kernel for one architecture."""

    @property
    def name(self) -> str: ...
    @property
    def arch(self) -> str: ...
    @property
    def block(self) -> tuple[int, int, int]: ...
    @property
    def dynamic_lds(self) -> int: ...
    @property
    def signature(self) -> Signature: ...
    @property
    def binary(self) -> bytes: ...
    @property
    def assembly(self) -> str: ...


class Executor(Protocol):
    """What takes the place of a GPU inside `simulate`."""

    @property
    def arch(self) -> str: ...
    def image_for(self, image: Image) -> Image: ...
    def launch(self, image: Image, grid: tuple[int, int, int], args: Sequence[Any]) -> None: ...


EXECUTOR: contextvars.ContextVar[Executor | None] = contextvars.ContextVar("executor", default=None)
ON_THE_CPU = 'is on the CPU: move it to a GPU, or run it under `with memhammer.simulate("gfx942"):`'


class Program:
    """Call it with one argument for each parameter. Outputs are written in place."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._loaded: dict[int, gpu.Kernel] = {}

    @property
    def name(self) -> str:
        return self._image.name

    @property
    def arch(self) -> str:
        return self._image.arch

    @property
    def binary(self) -> bytes:
        """The .hsaco or cubin."""
        return self._image.binary

    @property
    def assembly(self) -> str:
        return self._image.assembly

    def __repr__(self) -> str:
        return f"<memhammer program '{self.name}' for {self.arch}>"

    def __call__(self, *args: Any) -> None:
        executor = EXECUTOR.get()
        image = executor.image_for(self._image) if executor else self._image
        signature = image.signature
        kinds, values, geometry = _bind(signature, args)
        first = next(
            (param.name for param in signature.params if param.shape is not None), self.name
        )
        if executor and geometry.device not in (tensors.CPU, None):
            raise ValueError(f"'{first}' is on a GPU, but simulate() runs CPU tensors")
        if not executor and geometry.device in (tensors.CPU, None):
            raise ValueError(f"'{first}' {ON_THE_CPU}")
        if 0 in geometry.grid:
            return
        if executor:
            triples = zip(args, kinds, values, strict=True)
            flat = [
                tensors.flat_view(a, k) if isinstance(k, tensors.TensorType) else v
                for a, k, v in triples
            ]
            executor.launch(image, geometry.grid, [*flat, *geometry.symbols])
            return
        device = geometry.device or 0
        if device not in self._loaded:
            self._loaded[device] = gpu.Kernel(image, device)
        self._loaded[device].launch(geometry.grid, [*values, *geometry.symbols])


def _bind(signature: Signature, args: Sequence[Any]) -> tuple[list[Any], list[Any], Geometry]:
    """Each argument's type and its address or value, once all are checked."""
    if len(args) != len(signature.params):
        names = ", ".join(param.name for param in signature.params)
        raise TypeError(f"expected {len(signature.params)} arguments ({names}), got {len(args)}")
    kinds: list[Any] = []
    values: list[Any] = []
    for param, arg in zip(signature.params, args, strict=True):
        if param.shape is None:
            values.append(scalar(param, arg))
            kinds.append(values[-1].item())
            continue
        if param.written and tensors.is_read_only(arg):
            raise ValueError(f"'{param.name}' is read-only, but the kernel writes it")
        kind, address = tensors.describe(arg, param.name)
        kinds.append(kind)
        values.append(address)
    geometry = signature.geometry(tuple(kinds))
    check_addresses(signature, geometry, values)
    return kinds, values, geometry
