"""Record the kernels that models and scripts call, compile them, and write the bundle."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from memhammer._script import beside, run_script
from memhammer.benchmarks.workers import default_count
from memhammer.definition.images import CachedImage
from memhammer.deploy.models import Model
from memhammer.deploy.recording import recording, serve_paged, serve_sharded, serve_transformers
from memhammer.deploy.vllm_server import Server, layers_of, serve_vllm
from memhammer.errors import CompileError, issue
from memhammer.runtime.bundle import Entry, save_bundle
from memhammer.tuning import tuned

_WANTED: dict[str, CachedImage] = {}  # forked workers inherit it


@dataclass(frozen=True)
class Serving:
    """The ways in which each model will be called."""

    pages: tuple[int, ...]  # sizes of the cache's pages
    shards: int | None = None  # ranks of `sharded_attention`
    transformers: bool = False
    vllm: Server | None = None  # its back end makes the paged calls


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
                    _serve(model, serving, arch)
                if script:
                    run_script(script)
    if not _WANTED:
        raise ValueError(f"{script} calls no kernel")
    with beside(script):
        entries = list(_compiled(jobs))
    issue(warning for entry in entries for warning in entry.image.warnings)
    save_bundle(output, entries, tuned.answers(asked))
    return len(entries)


def _serve(model: Model, serving: Serving, arch: str) -> None:
    for page in serving.pages:
        if serving.vllm:
            for layer in layers_of(model, serving.vllm, arch):
                serve_vllm(layer, serving.vllm, page, arch)
        else:
            serve_paged(model, page)
        if serving.shards:
            serve_sharded(model, page, serving.shards)
    if serving.transformers:
        serve_transformers(model)


def _compile(key: str) -> Entry:
    image = _WANTED[key]
    assert image.identity
    try:
        return Entry(image.identity.key, image.stored, image.identity.source)
    except CompileError as error:
        raise CompileError(f"{error}\nwhile compiling {image.identity.key}") from None


def _compiled(jobs: int | None) -> Iterator[Entry]:
    from tqdm import tqdm

    count = min(jobs or default_count(None), len(_WANTED))
    with contextlib.ExitStack() as stack:
        if count == 1:
            images: Iterator[Entry] = map(_compile, _WANTED)
        else:
            pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            images = pool.map(_compile, _WANTED)
        yield from tqdm(images, desc="compiling", total=len(_WANTED), disable=None)
