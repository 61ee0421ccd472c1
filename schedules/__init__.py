"""Schedule primitives, recipes, and the tile sizes that suit each architecture."""

from typing import TYPE_CHECKING

from memhammer import _lazy

if TYPE_CHECKING:
    from memhammer.schedules.recipes.attention import schedule_attention
    from memhammer.schedules.recipes.matmul import schedule_matmul
    from memhammer.schedules.rules.functions import schedule_default, space_generator
    from memhammer.schedules.softmax.primitive import online_softmax
    from memhammer.schedules.staging import read_at, write_at

__all__ = [
    "online_softmax",
    "read_at",
    "schedule_attention",
    "schedule_default",
    "schedule_matmul",
    "space_generator",
    "write_at",
]

_lazy.export(
    __name__,
    {
        "online_softmax": "softmax.primitive",
        "read_at": "staging",
        "schedule_attention": "recipes.attention",
        "schedule_default": "rules.functions",
        "schedule_matmul": "recipes.matmul",
        "space_generator": "rules.functions",
        "write_at": "staging",
    },
)
