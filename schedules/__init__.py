"""Schedule primitives, recipes, and the tile sizes that suit each architecture."""

from typing import TYPE_CHECKING

from memhammer import _lazy

if TYPE_CHECKING:
    from memhammer.schedules.attention_recipe import schedule_attention
    from memhammer.schedules.matmul_recipe import schedule_matmul
    from memhammer.schedules.staging import read_at, write_at

__all__ = ["read_at", "schedule_attention", "schedule_matmul", "write_at"]

_lazy.export(
    __name__,
    {
        "read_at": "staging",
        "schedule_attention": "attention_recipe",
        "schedule_matmul": "matmul_recipe",
        "write_at": "staging",
    },
)
