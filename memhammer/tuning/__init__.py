"""The search for the best tiles, the estimate that ranks them, and the file of winners."""

from typing import TYPE_CHECKING

from memhammer import _lazy

if TYPE_CHECKING:
    from memhammer.tuning.meta_schedule import builder, runner

__all__ = ["builder", "runner"]

_lazy.export(__name__, {"builder": "meta_schedule", "runner": "meta_schedule"})
