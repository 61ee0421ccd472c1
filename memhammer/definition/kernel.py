"""`define`: a kernel with a name, which can be tuned, bundled and found without TVM."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from memhammer._lock import compiler_lock
from memhammer.arch import lookup
from memhammer.definition import keys
from memhammer.definition.choice import bundled_tiles, chosen_tiles, from_values
from memhammer.definition.divisibility import Facts, SpecializingProgram, assuming
from memhammer.definition.images import CachedImage, Identity, has_compiler, start_build
from memhammer.definition.sources import Source, UnknownSourceError
from memhammer.errors import CompileError
from memhammer.runtime import bundle
from memhammer.runtime.program import DRY_RUN, EXECUTOR, NO_PROGRAM, Program
from memhammer.runtime.tensors import is_compiling, outside_graph
from memhammer.tuning import tuned
from memhammer.tuning.tiles import Tiles

if TYPE_CHECKING:
    from memhammer.compiler import Build

Config = tuple[Any, ...]
Configure = Callable[[Any], Config | None]  # None: these tiles do not suit the call
TileList = Sequence[Any] | Callable[..., Sequence[Any]]
_MOST_REGISTERS = 256  # CDNA has more, but then runs one wave on each SIMD and hides no latency


def define(
    name: str,
    *,
    version: int = 1,
    tiles: TileList = (),
    specialize: bool = False,
    stable: bool = False,
) -> Callable[[Callable[..., Any]], Definition]:
    """Turn `write(arch, *config) -> PrimFunc` into a cached `(arch, *config) -> Program`.

    `tiles` lists candidates from the fastest to the leanest, or is a function of `(arch, *config)`
    that does. `write` then gets one of them as its last argument: the tuned one, or else the first
    that does not spill. `specialize` compiles for the divisibility of sizes and strides.
    With `stable`, bundles keep serving after the source is edited, until `version` changes.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:-]+", name):
        raise ValueError(f"a kernel's name is a word, as in @define('my.softmax'), not {name!r}")
    if type(version) is not int or version < 1:
        raise ValueError(f"'version' must be a positive integer, not {version!r}")
    return lambda write: Definition(write, name, version, tiles, specialize, stable)


class Definition:
    """Call it with an architecture and a configuration to get the program."""

    __qualname__: str

    def __init__(
        self,
        write: Callable[..., Any],
        name: str,
        version: int,
        tiles: TileList,
        specialize: bool,
        stable: bool,
    ) -> None:
        functools.update_wrapper(self, write)
        self.name, self.version = name, version
        self._write, self._source = write, Source(write)
        self._tiles = tiles if callable(tiles) else _listed(tiles)
        self._specializes, self._is_stable = specialize, stable
        self._programs: dict[Hashable, Program] = {}
        self._calls: dict[Hashable, tuple[Hashable, Program]] = {}

    def __reduce__(self) -> str:
        """Another process imports it by name, as it would a function."""
        return self.__qualname__

    @property
    def generation(self) -> Hashable:
        """Changes whenever other tiles may be chosen. Put it in the key of a cache of programs."""
        return tuned.generation()

    def __call__(self, arch: str, *config: Any, tiles: Any = None) -> Program:
        if is_compiling():
            return cast(Program, outside_graph(self.__call__)(arch, *config, tiles=tiles))
        if EXECUTOR.get() is DRY_RUN:
            return NO_PROGRAM
        tiles = _own(tiles)
        call, generation = (arch, keys.exact((config, tiles))), tuned.generation()
        try:
            found = self._calls.get(call)
        except TypeError:
            keys.plain(config)  # names the value, unless it is a dataclass that is not frozen
            raise
        if found is None or found[0] != generation:
            found = self._calls[call] = generation, self._serve(lookup(arch).name, config, tiles)
        return found[1]

    def choose(
        self, arch: str, configure: Configure, *, key: str | None, default: Any
    ) -> tuple[Program, Any]:
        """The program and its tiles, for a caller whose configuration or launch depends on these.

        `key` names the problem in the tuning file, if it can be tuned. `configure(tiles)` gives
        the configuration, or None if those tiles do not suit the call.
        """
        default = _own(default)
        if EXECUTOR.get() is DRY_RUN:
            return NO_PROGRAM, default
        arch = lookup(arch).name
        if bundle.LOADED and not has_compiler():  # then any tiles are better than none
            if found := self.bundled(arch, self.version, configure, key=key, default=default):
                return found
        for tiles in filter(None, (key and chosen_tiles(self.name, arch, key, [default]), default)):
            if (config := configure(tiles)) is not None:
                return self._callable(arch, config, tiles), tiles
        raise ValueError(f"the default tiles of '{self.name}' do not suit '{key}'")

    def bundled(
        self,
        arch: str,
        version: int,
        configure: Configure,
        *,
        key: str | None = None,
        default: Any = None,
    ) -> tuple[Program, Any] | None:
        """Like `choose`, for any version of the interface, but only from the loaded bundles.

        The tiles have the class of `default`. Those that the bundle recorded for `key` go first.
        """
        arch, default = lookup(arch).name, _own(default)
        held = bundle.holding(self.name, version, arch)
        choices: list[Any] = [None] if held and default is None else []
        if held and default is not None:
            stored = (from_values(default, entry.key.tiles or ()) for entry in held)
            choices = [*filter(None, (key and bundled_tiles(arch, key, default), default, *stored))]
        for tiles in dict.fromkeys(choices):
            config = configure(tiles)
            if config is not None and (entry := _find(held, config, tiles)):
                if version == self.version:
                    return self._callable(arch, config, tiles), tiles
                refuse = functools.partial(_no_source, entry.key)
                return Program(CachedImage(arch, refuse, Identity(entry.key), entry.image)), tiles
        return None

    def _known(self, arch: str, config: Config) -> list[Any]:
        return _listed(self._tiles(arch, *config)) if callable(self._tiles) else self._tiles

    def _serve(self, arch: str, config: Config, tiles: Any) -> Program:
        if tiles is None and (known := self._known(arch, config)):
            key = f"{self.name} {json.dumps(keys.plain(config))}"
            tiles = chosen_tiles(self.name, arch, key, known)
            for entry in () if tuned.TRIAL.get() else bundle.holding(self.name, self.version, arch):
                if keys.matches(entry.key.config, config):  # a bundle overrides the tuning file
                    tiles = entry.key.tiles and from_values(known[0], entry.key.tiles)
                    break
        return self._callable(arch, config, tiles)

    def _callable(self, arch: str, config: Config, tiles: Any) -> Program:
        general = self._program(arch, config, tiles)
        if not self._specializes:
            return general

        def special(facts: Facts) -> Program:
            held = bundle.holding(self.name, self.version, arch)
            if _find(held, config, tiles) and not _find(held, config, tiles, facts):
                return general
            return self._program(arch, config, tiles, facts)

        return SpecializingProgram(general, special)

    def _program(self, arch: str, config: Config, tiles: Any, facts: Facts = ()) -> Program:
        """With no `tiles`, it takes the first of the definition's own that fit."""
        entry = _find(bundle.holding(self.name, self.version, arch), config, tiles, facts)
        known_as = arch, keys.exact((config, tiles)), facts, entry
        with compiler_lock():
            if known_as not in self._programs:
                identity = self._identity(arch, config, tiles, facts)
                is_fresh = entry and (self._is_stable or entry.source == (identity.source or ""))
                start = functools.partial(self._build, arch, config, tiles, facts)
                image = CachedImage(
                    arch, start, identity, entry.image if entry and is_fresh else None
                )
                image.identify = functools.partial(self._identity, arch, config, tiles, facts)
                image.is_outdated = bool(entry) and not is_fresh
                image.general = self._program(arch, config, tiles)._image if facts else None
                self._programs[known_as] = Program(image)
            return self._programs[known_as]

    def _identity(self, arch: str, config: Config, tiles: Any, facts: Facts) -> Identity:
        key = bundle.Key(self.name, self.version, arch, *keys.plain((config, tiles, facts)))
        listed = tuple(self._known(arch, config)) if tiles is None else ()
        try:
            source = self._source.digest(config, tiles, listed) + json.dumps(keys.plain(listed))
        except UnknownSourceError as error:
            return Identity(key, None, "" if self._is_stable else str(error))
        return Identity(key, source)

    def _build(self, arch: str, config: Config, tiles: Any, facts: Facts) -> Build:
        choices = self._known(arch, config) if tiles is None else list(_leaner(tiles))

        def build(*chosen: Any) -> Build:
            try:
                written = self._write(arch, *config, *chosen)
            except Exception as error:
                if tiles is None or isinstance(error, ImportError | CompileError):
                    raise
                cause = f"'{self.name}' cannot be written with {chosen[0]}: {error!r}"
                raise CompileError(
                    cause, f"if {tuned.path()} holds these tiles, tune again"
                ) from error
            made = start_build(written, arch)
            return start_build(assuming(made.source, facts), arch) if facts else made

        for candidate in choices[:-1]:
            with contextlib.suppress(CompileError):  # whatever else is wrong, the last try tells
                made = build(candidate)
                if not made.report.scratch_bytes and made.report.registers <= _MOST_REGISTERS:
                    return made
        return build(*choices[-1:])


def _own(tiles: Any) -> Any:
    return Tiles.of(tiles) if isinstance(tiles, Mapping) else tiles


def _listed(tiles: Sequence[Any]) -> list[Any]:
    listed = [*map(_own, tiles)]
    if len({(type(each), *vars(Tiles.of(each))) for each in listed}) > 1:
        raise ValueError(f"all tiles must have the same fields in the same order, unlike {listed}")
    return listed


def _leaner(tiles: Any) -> Iterator[Any]:
    while tiles is not None:
        yield tiles
        tiles = tiles.leaner() if hasattr(tiles, "leaner") else None


def _find(
    held: Sequence[bundle.Entry], config: Config, tiles: Any, facts: Facts = ()
) -> bundle.Entry | None:
    wanted = config, tiles, facts
    return next((entry for entry in held if keys.matches(list(entry.key[3:]), wanted)), None)


def _no_source(key: bundle.Key) -> NoReturn:
    raise CompileError(
        f"only a bundle's binary is left of {key}, and a report or a simulation needs its source",
        "do without the bundle, or run `memhammer precompile` again",
    )
