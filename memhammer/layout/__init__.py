"""Where elements live: in memory, in the lanes of a wave, and in the banks of shared memory."""

from memhammer.layout.lanes import Bit, LaneLayout
from memhammer.layout.strided import Layout
from memhammer.layout.swizzle import Swizzle

__all__ = ["Bit", "LaneLayout", "Layout", "Swizzle"]
