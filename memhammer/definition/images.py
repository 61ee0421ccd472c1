"""A program's binary: from a bundle, else from the disk cache, else from the compiler."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from memhammer import _toolchain
from memhammer._lock import compiler_lock
from memhammer.arch import lookup
from memhammer.definition import child
from memhammer.errors import CompileError, CompileWarning, issue
from memhammer.runtime import bundle, cache
from memhammer.runtime.image import Dim3, Image, StoredImage
from memhammer.runtime.signature import Signature

if TYPE_CHECKING:
    from memhammer.compiler import Build

_T = TypeVar("_T")


class Identity(NamedTuple):
    """What stands for a defined kernel's program, so that it need not be written to be found."""

    key: bundle.Key
    source: str | None = None  # a digest, unless only the program's text can tell
    obstacle: str = ""  # why no bundle can hold it

    @property
    def text(self) -> str:
        return f"{self.key.text} {self.source}"


def has_compiler() -> bool:
    spec = _toolchain.tvm_spec()
    return bool(_toolchain.private_compiler() or (spec and not _toolchain.is_vendored(spec)))


def _import_tvm() -> None:
    """Before a kernel's function does, so that a TVM that cannot serve is an ImportError."""
    spec = _toolchain.tvm_spec()
    if spec and _toolchain.is_vendored(spec):
        raise ImportError(f"{spec.origin} is another package's own")
    try:
        import tvm  # noqa: F401
    except OSError as error:  # its libraries do not fit the installed apache-tvm-ffi
        raise ImportError(str(error)) from error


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

    A definition's `start` and `identify` can be pickled, so that a child can build the image.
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
        self.identify: Callable[[], Identity] | None = None  # finds `identity` anew
        self._build: Build | None = None
        self._stored = bundled

    @property
    def build(self) -> Build:
        """The compiler's stages, which the simulator and the report read. This needs TVM."""
        with compiler_lock():
            if self._build is None:
                try:
                    if self.identify:
                        _import_tvm()
                    self._build = self.start()
                except ImportError as error:
                    if (error.name or "").partition(".")[0] not in ("tvm", "tvm_ffi", ""):
                        raise
                    raise self._without_compiler(error) from error
            return self._build

    @property
    def stored(self) -> StoredImage:
        return self._stored or self._cached()

    @property
    def is_built_by_a_child(self) -> bool:
        return bool(self.identify and _toolchain.private_compiler())

    def _cached(self) -> StoredImage:
        tools, identity = _toolchain.identities(lookup(self.arch).platform), self.identity
        with compiler_lock(), _without_collections():
            if identity and identity.source:
                key = identity.text
            elif self.is_built_by_a_child:  # which alone could read the program's text
                self._stored = self._stored or self._compiled()
                return self._stored
            else:
                key = _text_of(self.build)
            image = self._stored or cache.load(key, tools)
            if image is None:
                with cache.building(key, _toolchain.compiler_timeout()):
                    if (image := cache.load(key, tools)) is None:
                        image = self._compiled()
                        cache.store(key, tools, image)
            self._stored = image
            return image

    def _compiled(self) -> StoredImage:
        build = None if self.is_built_by_a_child else self.build
        if self.identity and bundle.LOADED:
            issue([UserWarning(f"{self._not_bundled()}, so it is compiled now")])
        return StoredImage.of(build) if build else self._in_child(StoredImage.of)

    def simulate_in_child(self, grid: Dim3, args: Sequence[Any]) -> int:
        """As `sim.run`. The child works on copies, of which only the changed bytes are taken."""
        conflicts, changes = self._in_child(_simulate, grid, args)
        for position, (places, values) in changes.items():
            args[position].view("uint8")[places] = values
        return conflicts

    def _in_child(self, work: Callable[..., _T], *args: Any) -> _T:
        folder, identity = _toolchain.private_compiler(), self.identity
        assert folder and identity
        if identity.obstacle:
            raise CompileError(
                f"the compiler's process may not find the same '{identity.key.name}' as this one "
                f"has, because {identity.obstacle}",
                "pass such values as its configuration, or define it with stable=True",
            )
        expected = cache.source_digest(), identity.text
        subject = f"'{identity.key.name}' for {self.arch}"
        sent = self.start, self.identify, expected, work, args
        return cast(_T, child.call(folder, subject, _on_build, *sent))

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
        fix = (
            f"install apache-tvm, run `{_toolchain.SET_UP}` where that cannot share the "
            "environment, or load a bundle that `memhammer precompile` built for this use"
        )
        if self.is_built_by_a_child:
            need, fix = "a report needs the compiler in this process", "use `memhammer explain`"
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
    part = "" if build.part is None else f", launch {build.part},"
    return f"{build.source_name}{part} for {build.arch}: {shape} {build.source.script()}"


_builds_in_child: dict[str, Build] = {}


def _on_build(
    start: Callable[[], Build],
    identify: Callable[[], Identity],
    expected: tuple[str, str],
    work: Callable[..., _T],
    args: Sequence[Any],
) -> _T:
    """Runs in the child, which imported the kernel afresh and so may have another program."""
    identity = identify()
    if (cache.source_digest(), name := identity.text) != expected:
        raise CompileError(
            f"the compiler's process finds another '{identity.key.name}' than this one has: a "
            "file was changed since it was imported, or a global that the kernel reads was set",
            "restart, and pass such values as the kernel's configuration",
        )
    with _without_collections():
        if name not in _builds_in_child:
            _builds_in_child[name] = start()
        return work(_builds_in_child[name], *args)


def _simulate(build: Build, grid: Dim3, args: Sequence[Any]) -> tuple[int, dict[int, Any]]:
    before = {i: arg.view("uint8").copy() for i, arg in enumerate(args) if arg.ndim}
    conflicts, changes = build.simulate(grid, args), {}
    for position, old in before.items():
        new = args[position].view("uint8")
        if (places := (new != old).nonzero()[0]).size:
            changes[position] = places, new[places]
    return conflicts, changes
