"""Files with one key on each line."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memhammer._files import decode_text
from memhammer.problems.flags import cleaned
from memhammer.problems.keys import parse
from memhammer.problems.kinds import Problem


class Entry(NamedTuple):
    """A problem, or the reason why a line holds none."""

    where: str  # such as "configs.txt, line 3"
    problem: Problem | None
    error: str | None = None


def read_problems(source: str | os.PathLike[str]) -> Iterator[Entry]:
    """From a key, a file of keys, or "-" for standard input. A bad line stops no other."""
    if source == "-":
        name, text = "standard input", decode_text(sys.stdin.buffer.read())
    elif isinstance(source, str) and _is_key(source):
        name, text = "key", source
    else:
        name, text = str(source), decode_text(Path(source).read_bytes())
    if text is None or "\0" in text:
        yield Entry(name, None, "it is not a text file")
        return
    lines = [(n, line) for n, line in enumerate(re.split(r"\r*\n|\r", text), 1) if cleaned(line)]
    if not lines:
        yield Entry(name, None, "there is no problem in it")
    for number, line in lines:
        where = name if line is source else f"{name}, line {number}"
        try:
            problems = parse(line)
        except ValueError as error:
            yield Entry(where, None, str(error))
        else:
            yield from (Entry(where, problem) for problem in problems)


def _is_key(text: str) -> bool:
    has_flag = re.search(r"(^|\s)--?[A-Za-z]", cleaned(text))
    return not text.strip() or (bool(has_flag) and not os.path.exists(text))
