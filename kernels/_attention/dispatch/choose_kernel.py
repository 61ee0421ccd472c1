"""Choose the kernels that serve an attention call."""

from __future__ import annotations

import contextlib
import os

import memhammer as mh
from memhammer.kernels._attention.checked_call import Call, Config
from memhammer.kernels._attention.dispatch import launch_decode, launch_prefill
from memhammer.schedules.tiles.decode import MOST_QUERIES

_MAX_WORKGROUPS = 60_000  # with a chip's worth of segments on top, they fit one grid axis
_VARIABLE = "MEMHAMMER_DECODE"
_SETTINGS = {"": None, "0": False, "1": True}
_built: set[tuple[str, Config]] = set()


def attend(call: Call, decode: bool | None = None) -> None:
    """`decode` insists on the decode kernel or forbids it; else the environment may say."""
    if decode is not None and not isinstance(decode, bool):
        raise TypeError(f"'decode' must be True, False or None, not {decode!r}")
    if decode and (reason := why_not_decode(call)):
        raise ValueError(f"decode attention does not apply: {reason}")
    wanted = _setting() if decode is None else decode
    count, queries = launch_decode.sequences(call), _max_queries(call)
    if (
        wanted is False
        or _is_for_training(call)
        or not count
        or _is_too_large(call, count, queries)
    ):
        launch_prefill.prefill(call)
        return
    if queries <= MOST_QUERIES:
        launch_decode.launch(call, max(queries, 1))
    elif call.config.page_size and (wanted or _may_be_mixed(call, count)):
        launch_prefill.prefill(call, skip=MOST_QUERIES)
        launch_decode.launch(call, MOST_QUERIES, mixed=True)
    else:
        launch_prefill.prefill(call)
    if (call.arch, call.config) not in _built and call.tensors["q"].is_cuda:
        _build_other_routes(call)


def why_not_decode(call: Call) -> str:
    """Why the decode kernel is not meant for this whole call, or "" if it is."""
    count, queries = launch_decode.sequences(call), _max_queries(call)
    if _is_for_training(call):
        return "it has no dropout and takes no packed sequences"
    if _is_too_large(call, count, queries):
        return f"the {count} sequences of 'seqused_k' and the rows of 'q' are too many for one grid"
    if queries <= MOST_QUERIES:
        return ""
    if call.max_seqlen_q is None:
        return f"without 'max_seqlen_q', one sequence may have all {queries} queries"
    return f"'max_seqlen_q' is {call.max_seqlen_q}, and the longest query length is {MOST_QUERIES}"


def is_turned_off() -> bool:
    return _setting() is False


def _setting() -> bool | None:
    text = os.environ.get(_VARIABLE, "")
    if text not in _SETTINGS:
        raise ValueError(f"{_VARIABLE} must be 0 or 1, not {text!r}")
    return _SETTINGS[text]


def _max_queries(call: Call) -> int:
    tokens = call.tensors["q"].shape[0 if call.config.page_size else 2]
    return tokens if call.max_seqlen_q is None else min(call.max_seqlen_q, tokens)


def _is_for_training(call: Call) -> bool:
    return call.config.packed or "dropout_p" in call.tensors


def _is_too_large(call: Call, count: int, queries: int) -> bool:
    passes = call.tensors["q"].shape[0] // max(queries, 1)
    return count + passes > _MAX_WORKGROUPS


def _may_be_mixed(call: Call, count: int) -> bool:
    """Whether the tokens leave room for a short sequence. A wrong guess only costs time."""
    return count > 1 and call.tensors["q"].shape[0] != count * _max_queries(call)


def _build_other_routes(call: Call) -> None:
    """A server's first call builds all that later batches can need, so that none of them stalls."""
    if call.config.page_size:
        _, segments, merge = launch_decode.programs(call)
        for program in (
            launch_prefill.tuned_program(call.arch, call.config, launch_prefill.program.generation),
            segments,
            merge,
        ):
            with contextlib.suppress(mh.CompileError):  # a bundle may hold only what is used
                _ = program and program.binary
    _built.add((call.arch, call.config))
