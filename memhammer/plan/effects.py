"""What steps read and write."""

from __future__ import annotations

from memhammer.ir.expr import Buffer
from memhammer.ir.stmt import Stmt, buffers_read, buffers_written
from memhammer.plan.steps import Ahead, Mbarrier, Post, Receive, Sync, Work


def effects(*stmts: Stmt) -> set[tuple[Buffer, bool]]:
    """(buffer, writes) for these steps themselves, their bodies aside."""
    found: set[tuple[Buffer, bool]] = set()
    for stmt in stmts:
        if isinstance(stmt, Work):
            found |= effects(stmt.nest) - {(element.value, False) for element in stmt.held}
        elif isinstance(stmt, Ahead):
            inner = effects(*(work.nest for work in stmt.works))
            found |= {effect for effect in inner if stmt.kind == "issue" or not effect[1]}
        elif isinstance(stmt, Mbarrier):
            found |= {(stmt.mbarriers, False), *((tile, True) for tile in stmt.tiles)}
        elif isinstance(stmt, Post | Receive):
            tiles = (tile for scalar in stmt.message.scalars for tile in scalar.buffers)
            found |= {(tile, isinstance(stmt, Receive)) for tile in tiles}
        elif isinstance(stmt, Sync):
            found |= {(buffer, True) for buffer in stmt.buffers}
        else:
            found |= {(buffer, False) for buffer in buffers_read(stmt)}
            found |= {(buffer, True) for buffer in buffers_written(stmt)}
    return found
