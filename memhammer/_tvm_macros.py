"""Make a call of a `T.inline` macro cheap."""

from __future__ import annotations

import sys
import traceback
from typing import Any


def speed_up_macros(macro_class: Any) -> None:
    """TVM finds the running parser by `inspect.getouterframes`, which searches all modules for each
    frame of the parser's own. With PyTorch imported, that would be most of the time of a build."""

    def find_parser(macro: Any) -> Any:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if (parser := frame.f_globals.get(macro.parser_object_name)) is not None:
                return parser
        raise RuntimeError("a T.inline macro can be called only in a TVMScript function")

    macro_class._find_parser_def = find_parser
