"""Apply the rules to a whole function."""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule

from memhammer.arch import lookup
from memhammer.schedules import _accesses
from memhammer.schedules._attempts import attempt
from memhammer.schedules.recipes.attention import schedule_attention
from memhammer.schedules.rules import blocks
from memhammer.schedules.rules.choices import Choices
from memhammer.schedules.rules.products import as_product, schedule_product, split_groups
from memhammer.schedules.rules.workgroups import schedule_workgroups, share_long_reduction
from memhammer.schedules.softmax.definitions import read_formulas
from memhammer.schedules.softmax.recognition import find_product, recognise


def schedule_default(sch: Schedule, arch: str) -> Schedule:
    """Schedule a function of blocks for `arch`, by the search's rules without a search.

    Returns `sch`.
    """
    arch = lookup(arch).name
    _check(sch)
    if not attempt(sch, _as_attention, arch):
        _apply_rules(sch, arch, Choices())
    return sch


def _as_attention(sch: Schedule, arch: str) -> bool:
    """No trace can hold this step, so a search does not take it."""
    formulas = read_formulas(sch.mod[sch.func_working_on])
    if not recognise(formulas, find_product(formulas)).suits_matrix_units:
        return False
    schedule_attention(sch, arch=arch)
    return True


def space_generator() -> Any:
    """The design spaces of a function of blocks, for MetaSchedule to search."""
    from memhammer.schedules.rules.search_space import SearchSpace  # MetaSchedule is slow to load

    return SearchSpace(design_spaces)


def design_spaces(module: Any, arch: str, seed: int) -> list[Schedule]:
    _check(Schedule(module))
    spaces: list[Schedule] = []
    count = 1
    while len(spaces) < count:
        sch, choices = Schedule(module, seed=seed), Choices(space=len(spaces))
        _apply_rules(sch, arch, choices)
        spaces.append(sch)
        count = choices.spaces
    return spaces


def _apply_rules(sch: Schedule, arch: str, choices: Choices) -> None:
    for block in blocks.all_blocks(sch):
        if not blocks.is_elementwise(sch, block) and not as_product(sch, block):
            attempt(sch, split_groups, block)
    # What feeds a product must wait until the product has a copy that can take it in.
    for block in blocks.all_blocks(sch):
        if blocks.is_elementwise(sch, block):
            if not any(as_product(sch, consumer) for consumer in sch.get_consumers(block)):
                attempt(sch, Schedule.compute_inline, block)
    products = [(block, as_product(sch, block)) for block in blocks.all_blocks(sch)]
    for block, product in products:
        if product:
            attempt(sch, schedule_product, block, product, arch, choices)
    for block in blocks.all_blocks(sch):
        if not (blocks.is_placed(sch, block) or blocks.is_elementwise(sch, block)):
            attempt(sch, share_long_reduction, block, choices)
    while rest := [block for block in blocks.all_blocks(sch) if not blocks.is_placed(sch, block)]:
        schedule_workgroups(sch, rest[-1], choices)


def _check(sch: Schedule) -> None:
    body = sch.mod[sch.func_working_on].body
    if any(loop.thread_binding is not None for loop in _accesses.find(body, "For")):
        raise ValueError("the function is scheduled already: it binds a loop to the GPU")
    *found, root = _accesses.find(body, "SBlock") or [None]
    if not found:
        raise ValueError("the function has no blocks to schedule; put each store in a T.sblock")
    for block in found:
        is_opaque = any(axis.iter_type == tirx.IterVar.Opaque for axis in block.iter_vars)
        is_flat = not _accesses.loops_in(block) and not _accesses.find(block.body, "SBlock")
        if is_opaque or not is_flat:
            cause = "is not one element's work under loops of its own"
            raise ValueError(f"block '{block.name_hint}' {cause}, so no rule applies to it")
    if len(_accesses.find(root, "BufferStore")) > sum(
        len(_accesses.find(block, "BufferStore")) for block in found
    ):
        raise ValueError("the function stores outside its blocks; put each store in a T.sblock")
