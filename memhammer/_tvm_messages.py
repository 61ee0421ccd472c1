"""Add the cause and a way out to an error of TVM's parser that most kernel authors meet."""

from __future__ import annotations

import functools
import re
from types import ModuleType
from typing import Any

_UNDECLARED = re.compile(r"buffer (\w+) is used at \S*\.block\.(?:reads|writes)\[")


def explain_scalars_in_blocks(analysis: ModuleType) -> None:
    """`t = ...` allocates a scalar. TVM lists it among what the block round it reads from outside,
    and then refuses its own list. What TVM accepts stays the same: only the message changes."""
    verify = analysis.verify_well_formed

    @functools.wraps(verify)
    def verify_well_formed(*args: Any, **kwargs: Any) -> Any:
        try:
            return verify(*args, **kwargs)
        except Exception as error:
            if found := _UNDECLARED.search(str(error)):
                name = found[1]
                error.args = (
                    f"{error}\n\nTVM cannot allocate '{name}' inside a T.sblock, such as an "
                    f"auto_copy block. To name a value there, write `{name}: T.let = ...` or "
                    f"`{name} = T.meta_var(...)`. For a variable or a tile, use "
                    "T.sblock_alloc_buffer.",
                )
            raise

    vars(analysis)["verify_well_formed"] = verify_well_formed
