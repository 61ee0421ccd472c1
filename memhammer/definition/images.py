"""A program's binary: from a bundle, else from the disk cache, else from the compiler."""

from __future__ import annotations

import contextlib
import gc
import importlib.util
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from memhammer import _toolchain
from memhammer._lock import compiler_lock
from memhammer.arch import lookup
from memhammer.errors import CompileError, CompileWarning, issue
from memhammer.runtime import bundle, cache
from memhammer.runtime.image import Dim3, Image, StoredImage
from memhammer.runtime.signature import Signature

if TYPE_CHECKING:
    from memhammer.compiler import Build


class Identity(NamedTuple):
    """What stands for a defined kernel's program, so that it need not be written to be found."""

    key: bundle.Key
    source: str | None = None  # a digest, unless only the program's text can tell
    obstacle: str = ""  # why no bundle can hold it


def has_compiler() -> bool:
    try:
        return importlib.util.find_spec("tvm") is not None
    except ImportError:
        return False


def start_build(source: Any, arch: Any) -> Build:
    """Serving never gets here, and so never imports TVM."""
    from memhammer import compiler

    return compiler.start_build(source, arch)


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


class CachedImage:
    """Each part is found when first needed. With no `identity`, the program's text is its key.

    A definition's `start` can be pickled, so that another process can build the image.
    """

    def __init__(
        self,
        arch: str,
        start: Callable[[], Build],
        identity: Identity | None = None,
        bundled: StoredImage | None = None,
    ) -> None:
        self.arch, self.start, self.identity = arch, start, identity
        self.is_outdated = False  # a loaded bundle holds it, but built from other source
        self.general: Image | None = None  # if it is specialized: the image that assumes nothing
        self._build: Build | None = None
        self._stored = bundled

    @property
    def build(self) -> Build:
        """The compiler's stages, which the simulator and the report read. This needs TVM."""
        with compiler_lock():
            if self._build is None:
                try:
                    self._build = self.start()
                except ImportError as error:
                    if (error.name or "").partition(".")[0] not in ("tvm", "tvm_ffi", ""):
                        raise
                    raise self._without_compiler(error) from error
            return self._build

    @property
    def stored(self) -> StoredImage:
        return self._stored or self._cached()

    def _cached(self) -> StoredImage:
        tools, identity = _toolchain.identities(lookup(self.arch).platform), self.identity
        with compiler_lock(), _without_collections():
            is_known = identity and identity.source
            key = f"{identity.key.text} {identity.source}" if identity and is_known else None
            key = key or _text_of(self.build)
            image = self._stored or cache.load(key, tools)
            if image is None:
                build = self.build
                if identity and bundle.LOADED:
                    issue([UserWarning(f"{self._not_bundled()}, so it is compiled now")])
                image = StoredImage.of(build)
                cache.store(key, tools, image)
            self._stored = image
            return image

    def _not_bundled(self) -> str:
        key = self.identity and self.identity.key
        if self.is_outdated:
            return f"the source of {key} has changed since its bundle was built"
        if not bundle.LOADED:
            return f"{key} is not compiled yet"
        return f"the loaded bundles (for {', '.join(bundle.loaded_archs())}) lack {key}"

    def _without_compiler(self, error: ImportError) -> CompileError:
        need = self._not_bundled()
        if self._stored:
            need = "a report or a simulation needs more than a stored binary"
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
