"""Programs that are written and compiled on first use, once for each configuration and chip."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import gc
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from memhammer import _toolchain
from memhammer._lock import compiler_lock
from memhammer.arch import lookup
from memhammer.errors import CompileError, CompileWarning
from memhammer.runtime import bundle, cache, gpu, tensors
from memhammer.runtime.image import Dim3, StoredImage
from memhammer.runtime.program import EXECUTOR, ON_THE_CPU, Program
from memhammer.runtime.signature import Signature

if TYPE_CHECKING:
    from memhammer.compiler import Build

_PLAIN = {"NoneType", "bool", "int", "float", "str", "bytes", "torch.dtype", "torch.Size"}


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Importing TVM and compiling make many objects, and each sweep visits all of PyTorch's too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def current_arch(tensor: Any, name: str = "tensor") -> str:
    """The architecture that would run a kernel on this tensor: its GPU's, or the simulated one."""
    if executor := EXECUTOR.get():
        return executor.arch
    if getattr(tensor, "is_cuda", False):
        return gpu.arch_of(tensor.get_device())
    device = tensors.describe(tensors.adopt(tensor, name), name)[0].device
    if device == tensors.CPU:
        raise ValueError(f"'{name}' {ON_THE_CPU}")
    return gpu.arch_of(device)


class CachedImage:
    """An image from a bundle, else from the disk cache, else from the compiler, when first needed.

    With a `key` that stands for the program, a stored image is found without writing the program.
    Without one, the program's whole text is the key.
    """

    def __init__(self, arch: str, start: Callable[[], Build], key: str | None = None) -> None:
        self.arch, self.key, self._start = arch, key, start
        self._build: Build | None = None
        self._stored: StoredImage | None = None

    @property
    def build(self) -> Build:
        """The compiler's stages, which the simulator and the report read. This needs TVM."""
        with compiler_lock():
            if self._build is None:
                try:
                    self._build = self._start()
                except ImportError as error:
                    if (error.name or "").partition(".")[0] not in ("tvm", "tvm_ffi", ""):
                        raise
                    raise self._without_compiler(error) from error
            return self._build

    @property
    def stored(self) -> StoredImage:
        if self._stored is None:
            self._stored = bundle.LOADED.get(self.key or "") or self._cached()
        return self._stored

    def _cached(self) -> StoredImage:
        tools = _toolchain.identities(lookup(self.arch).platform)
        with compiler_lock(), _without_collections():
            key = self.key or _text_of(self.build)
            image = self._stored or cache.load(key, tools)
            if image is None:
                build = self.build
                if self.key and bundle.LOADED:
                    warnings.warn(f"{self._not_bundled()}, so it is compiled now", stacklevel=2)
                image = StoredImage.of(build)
                cache.store(key, tools, image)
            self._stored = image
            return image

    def _not_bundled(self) -> str:
        return f"the loaded bundles (for {', '.join(bundle.loaded_archs())}) lack {self.key}"

    def _without_compiler(self, error: ImportError) -> CompileError:
        if self._stored or self.key in bundle.LOADED:
            need = "a report or a simulation needs more than a stored binary"
        else:
            need = self._not_bundled() if bundle.LOADED else f"{self.key} is not compiled yet"
        fix = "install apache-tvm, or load a bundle that `memhammer precompile` built for this use"
        return CompileError(f"{need}, and TVM cannot be imported ({error})", fix)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def block(self) -> Dim3:
        return self.stored.block

    @property
    def dynamic_lds(self) -> int:
        return self.stored.dynamic_lds

    @property
    def signature(self) -> Signature:
        return self.stored.signature

    @property
    def binary(self) -> bytes:
        return self.stored.binary

    @property
    def assembly(self) -> str:
        return self.stored.assembly

    @property
    def warnings(self) -> tuple[CompileWarning, ...]:
        return self.stored.warnings

    @property
    def report(self) -> Any:
        return self.build.report


def _text_of(build: Build) -> str:
    """The script holds the names, and the hash whatever printing rounds or leaves out."""
    import tvm_ffi

    shape = tvm_ffi.structural_hash(build.source, map_free_vars=True)
    return f"{build.source_name} for {build.arch}: {shape} {build.source.script()}"


def _is_ours(thing: Any) -> bool:
    """Whether the digest of our sources covers this function or class."""
    name = getattr(thing, "__qualname__", "<")
    return "<" not in name and str(thing.__module__).startswith("memhammer.")


def _spell(value: Any) -> str:
    """The same text in any process. Raises TypeError for anything but plain data."""
    kind = type(value)
    if f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.") in _PLAIN:
        return repr(value)
    if kind is tuple or (isinstance(value, tuple) and _is_ours(kind)):
        return f"({', '.join(map(_spell, value))})"
    if kind is frozenset:
        return f"{{{', '.join(sorted(map(_spell, value)))}}}"
    if isinstance(value, enum.Enum) and _is_ours(kind):
        return f"{kind.__name__}.{value.name}"
    if dataclasses.is_dataclass(value) and _is_ours(kind):
        fields = (f"{f.name}={_spell(getattr(value, f.name))}" for f in dataclasses.fields(value))
        return f"{kind.__name__}({', '.join(fields)})"
    raise TypeError(kind)


def _image(write: Callable[..., Any], arch: Any, config: tuple[Hashable, ...]) -> CachedImage:
    def start() -> Build:
        from memhammer.compiler import start_build

        written = write(arch, *config)
        image = written._image if isinstance(written, Program) else None
        if isinstance(image, CachedImage) and image.arch == lookup(arch).name:
            return image.build  # it was compiled to see whether it fits
        return start_build(written, arch)

    # Any other function may read globals, files or callables, which no key could describe.
    if _is_ours(write):
        try:
            call = f"{write.__module__}.{write.__qualname__}{_spell(config)}"
        except TypeError:
            pass
        else:
            return CachedImage(lookup(arch).name, start, f"{call} for {lookup(arch).name}")
    build = start()
    return CachedImage(build.arch, lambda: build)


def _exact(value: Any) -> Any:
    """Tells apart what Python finds equal and a program would not: 1, 1.0 and True; 0 and -0."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if isinstance(value, tuple):
        return kind, *map(_exact, value)
    if isinstance(value, frozenset):
        return kind, frozenset(map(_exact, value))
    if isinstance(value, numbers.Number):
        return kind, repr(value)
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, f.name) for f in dataclasses.fields(value) if f.compare)
        return kind, value, *(_exact(x) for x in fields if isinstance(x, Hashable))
    return kind, value


def jit(write: Callable[..., Any]) -> Callable[..., Program]:
    """Turn `write(arch, *config) -> PrimFunc` into a cached `(arch, *config) -> Program`.

    The configuration must be hashable. `write` runs at most once for each in a process, and the
    binary is kept in the disk cache.
    """
    programs: dict[Hashable, Program] = {}

    @functools.wraps(write)
    def specialize(arch: Any, *config: Hashable) -> Program:
        key = arch, _exact(config)
        program = programs.get(key)
        if program is None:
            with compiler_lock():
                program = programs.get(key) or Program(_image(write, arch, config))
                programs[key] = program
        return program

    return specialize
