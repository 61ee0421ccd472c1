"""Choose the kernels that serve an attention call.

All of them take any sequence and cut it by the same rule. They differ in the height of their tiles.
"""

from __future__ import annotations

import contextlib
import os

import memhammer as mh
from memhammer.kernels._attention.checked_call import LARGEST_VALUE, Call, Config, flag
from memhammer.kernels._attention.dispatch import (
    launch_decode,
    launch_latent,
    launch_masks,
    launch_prefill,
    launch_segments,
    release_0_1,
)
from memhammer.kernels._attention.dispatch.launch_segments import Assignment, Kernel
from memhammer.schedules.tiles import latent, segments
from memhammer.schedules.tiles.decode import MOST_QUERIES

_VARIABLE = "MEMHAMMER_DECODE"
_SETTINGS = {"": None, "0": False, "1": True}
_ANY_ROWS = range(1, 1 << 31)
_built: set[tuple[str, Config]] = set()


def attend(call: Call, decode: bool | None = None, batch_invariant: bool = False) -> None:
    """`decode` insists on the decode kernel or forbids it; else the environment may say."""
    if decode is not None and not isinstance(decode, bool):
        raise TypeError(f"'decode' must be True, False or None, not {decode!r}")
    if decode and (reason := why_not_decode(call)):
        raise ValueError(f"decode attention does not apply: {reason}")
    wanted = _setting() if decode is None else decode
    if _is_for_training(call):
        if call.config.is_latent:
            raise ValueError(f"dropout and packed sequences need a head size up to {LARGEST_VALUE}")
        wanted = False
    batch_invariant = flag("batch_invariant", batch_invariant)
    if not (call.sequences and call.tokens):
        return
    if not batch_invariant and call.mask_summary is None and release_0_1.attend(call, wanted):
        return
    if call.spans:
        launch_masks.find_key_spans(call, call.spans)
    summary = launch_masks.summary(call)
    launch_segments.launch(call, _assignments(call, wanted, batch_invariant), summary)
    if (call.arch, call.config) not in _built and call.tensors["q"].is_cuda:
        _build_other_kernels(call)


def why_not_decode(call: Call) -> str:
    """Why the decode kernel is not meant for this whole call, or "" if it is."""
    if _is_for_training(call):
        return "it has no dropout and takes no packed sequences"
    if call.max_queries <= MOST_QUERIES:
        return ""
    if call.max_seqlen_q is None:
        return f"without 'max_seqlen_q', one sequence may have all {call.tokens} queries"
    return f"'max_seqlen_q' is {call.max_seqlen_q}, and the longest query length is {MOST_QUERIES}"


def is_turned_off() -> bool:
    return _setting() is False


def _setting() -> bool | None:
    text = os.environ.get(_VARIABLE, "")
    if text not in _SETTINGS:
        raise ValueError(f"{_VARIABLE} must be 0 or 1, not {text!r}")
    return _SETTINGS[text]


def _is_for_training(call: Call) -> bool:
    return call.config.packed or "dropout_p" in call.tensors


def _assignments(call: Call, decode: bool | None, batch_invariant: bool) -> list[Assignment]:
    """The decode kernel takes the sequences that fit its tile, and the prefill kernel the rest."""
    group, is_ragged = call.config.group, bool(call.config.page_size)
    limit = {None: _decode_rows(call), False: 0, True: MOST_QUERIES * group}[decode]
    most = call.max_queries * group
    # A wrong guess at the fewest rows only costs time, but which kernel runs shows in the bits.
    fewest = (call.tokens - (call.sequences - 1) * call.max_queries) * group if is_ragged else most
    if is_ragged and (batch_invariant or decode):
        fewest = 0

    def assigned(kernel: Kernel, rows: range, is_decode: bool) -> Assignment:
        return Assignment(kernel, rows, segments.invariant_cuts(is_decode) * batch_invariant)

    if most <= limit:
        return [assigned(_decode_kernel(call), _ANY_ROWS, is_decode=True)]
    prefill = _prefill_kernel(call, "usual" if batch_invariant else None)
    if limit < group or fewest > limit:
        return [assigned(prefill, _ANY_ROWS, is_decode=False)]
    return [
        assigned(prefill, _ANY_ROWS[limit:], is_decode=False),
        assigned(_decode_kernel(call), _ANY_ROWS[:limit], is_decode=True),
    ]


def _decode_rows(call: Call) -> int:
    """In the decode kernel's default tile."""
    if call.config.is_latent:
        return latent.latent_tiles(call.arch, few_rows=True).block
    even = launch_decode.has_even_kv_heads(call)
    return launch_decode.default_tiles(call.arch, call.config, even).block


def _decode_kernel(call: Call) -> Kernel:
    if call.config.is_latent:
        return launch_latent.kernel(call, few_rows=True)
    return launch_decode.kernel(call)


def _prefill_kernel(call: Call, height: launch_prefill.Height | None) -> Kernel:
    if call.config.is_latent:
        return launch_latent.kernel(call, few_rows=False)
    return launch_prefill.kernel(call, height or launch_prefill.best_height(call))


def _build_other_kernels(call: Call) -> None:
    """A server's first call builds all that later batches can need, so that none of them stalls."""
    if call.config.page_size and not _is_for_training(call):
        kernels = (
            _decode_kernel(call),
            _prefill_kernel(call, "usual"),
            _prefill_kernel(call, "short"),
        )
        for program in (*(kernel.program for kernel in kernels), launch_segments.merger(call)):
            with contextlib.suppress(mh.CompileError):  # a bundle may hold only what is used
                _ = program.binary
    _built.add((call.arch, call.config))
