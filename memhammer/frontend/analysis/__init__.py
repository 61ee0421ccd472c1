"""Questions about memory accesses, answered for every value of every index and scalar.

Each answer errs on the safe side: "may meet" and "may be unwritten" include "don't know".
"""

from memhammer.frontend.analysis.accesses import Access, Region
from memhammer.frontend.analysis.coverage import fills, flows, sets_before_reading, unset_read
from memhammer.frontend.analysis.integer_sets import IntegerSet, implies
from memhammer.frontend.analysis.overlap import may_disagree, may_meet, may_share, meetings

__all__ = [
    "Access",
    "IntegerSet",
    "Region",
    "fills",
    "flows",
    "implies",
    "may_disagree",
    "may_meet",
    "may_share",
    "meetings",
    "sets_before_reading",
    "unset_read",
]
