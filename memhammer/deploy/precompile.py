"""Record the kernels that models and scripts call, compile them, and write the bundle."""

from __future__ import annotations

import contextlib
import multiprocessing
import runpy
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from memhammer.benchmarks.workers import default_count
from memhammer.deploy.models import Model
from memhammer.deploy.recording import recording, serve_paged, serve_sharded, serve_transformers
from memhammer.errors import CompileError, issue
from memhammer.runtime.bundle import save_bundle
from memhammer.runtime.image import StoredImage
from memhammer.specialize import CachedImage
from memhammer.tuning import tuned

_WANTED: dict[str, CachedImage] = {}  # forked workers inherit it


@dataclass(frozen=True)
class Serving:
    """The ways in which each model will be called."""

    pages: tuple[int, ...]  # sizes of the cache's pages
    shards: int | None = None  # ranks of `sharded_attention`
    transformers: bool = False


def precompile(
    output: Path,
    archs: Sequence[str],
    models: Sequence[Model],
    serving: Serving,
    *,
    script: Path | None = None,
    jobs: int | None = None,
) -> int:
    """Write the bundle, and return the number of kernels in it."""
    _WANTED.clear()
    with tuned.trying() as asked:
        for arch in archs:
            with recording(arch, _WANTED):
                for model in models:
                    _serve(model, serving)
                if script:
                    _run_script(script)
    if not _WANTED:
        raise ValueError(f"{script} calls no kernel")
    images = dict(zip(_WANTED, _compiled(jobs), strict=True))
    issue(warning for image in images.values() for warning in image.warnings)
    save_bundle(output, images, tuned.answers(asked))
    return len(images)


def _serve(model: Model, serving: Serving) -> None:
    for page in serving.pages:
        serve_paged(model, page)
        if serving.shards:
            serve_sharded(model, page, serving.shards)
    if serving.transformers:
        serve_transformers(model)


def _run_script(path: Path) -> None:
    """As `python` would. Its neighbours run again for each architecture, since they may call."""
    folder, imported = path.resolve().parent, set(sys.modules)
    arguments, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise ValueError(f"{path} exited with {stop.code}") from None
    finally:
        sys.argv = arguments
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - imported:
            if _is_neighbour(name, folder):
                del sys.modules[name]


def _is_neighbour(module: str, folder: Path) -> bool:
    top = module.partition(".")[0]
    file = Path(str(getattr(sys.modules[module], "__file__", None)))
    return top != "memhammer" and (file == folder / f"{top}.py" or folder / top in file.parents)


def _compile(key: str) -> StoredImage:
    try:
        return _WANTED[key].stored
    except CompileError as error:
        raise CompileError(f"{error}\nwhile compiling {key}") from None


def _compiled(jobs: int | None) -> Iterator[StoredImage]:
    from tqdm import tqdm

    count = min(jobs or default_count(None), len(_WANTED))
    with contextlib.ExitStack() as stack:
        if count == 1:
            images: Iterator[StoredImage] = map(_compile, _WANTED)
        else:
            pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            images = pool.map(_compile, _WANTED)
        yield from tqdm(images, desc="compiling", total=len(_WANTED), disable=None)
