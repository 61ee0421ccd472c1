"""Split a line into a first word and flags, however it was typed."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable

from memhammer.problems.kinds import FLOAT_NAMES, TYPE_NAMES

# Word processors turn hyphens into dashes, and add marks that nobody can see.
_TYPOGRAPHY = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-") | dict.fromkeys(
    map(ord, "\ufeff\u200b\u200e\u200f\x1a\"'\u2018\u2019\u201c\u201d"), ""
)
_WORD = re.compile(r"\[[^][]*\]|\S+")
_FLAG = re.compile(r"--?([A-Za-z][\w-]*)")
_TYPES = {short: name for name, short in TYPE_NAMES.items()}
_TYPES |= {"fp16": "float16", "half": "float16", "bfp16": "bfloat16", "fp32": "float32"}
_TYPES |= {f"f8{name[7:]}": name for name in TYPE_NAMES if name.startswith("float8_")}


def cleaned(line: str) -> str:
    """Without its comment, and with plain punctuation."""
    return unicodedata.normalize("NFKC", line).translate(_TYPOGRAPHY).partition("#")[0].strip()


def type_named(word: str) -> str:
    return _TYPES.get(word.lower(), word.lower())


def factor_types(dtype: str) -> tuple[str, str]:
    """The first factor's type, and the second's if it differs, as in fp8_bf8."""
    parts = dtype.split("_")
    if len(parts) != 2 or dtype.startswith("float8_"):
        return dtype, ""
    first, second = map(type_named, parts)
    return first, second * (second != first)


class Flags:
    """Reading a flag uses it up, so that `finish` can name those that nothing read."""

    def __init__(self, line: str) -> None:
        words = _WORD.findall(re.sub(r"\s*,\s*", ",", cleaned(line).replace("=", " ")))
        self.first = words.pop(0).lower() if words and not _FLAG.fullmatch(words[0]) else ""
        self._values: dict[str, str] = {}
        self._asked: list[str] = []
        while words:
            if not (flag := _FLAG.fullmatch(word := words.pop(0))):
                raise ValueError(f"expected a flag such as -m, but found '{word}'")
            if not words or _FLAG.fullmatch(words[0]):
                raise ValueError(f"{word} has no value")
            self._set(flag[1], words.pop(0))

    def _set(self, name: str, value: str) -> None:
        if self._values.setdefault(name, value) != value:
            raise ValueError(f"-{name} is given twice, as {self._values[name]} and as {value}")

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def names(self) -> list[str]:
        return list(self._values)

    def rename(self, pairs: Iterable[tuple[str, str]]) -> None:
        for old, new in pairs:
            if old in self._values:
                self._set(new, self._values.pop(old))

    def text(self, name: str) -> str | None:
        self._asked.append(name)
        return self._values.pop(name, None)

    def integers(
        self, name: str, default: list[int] | None = None, least: int | None = None
    ) -> list[int]:
        text = self.text(name)
        if text is None and default is None:
            raise ValueError(f"-{name} is missing")
        if text is None:
            return default or []
        inside = text[1:-1] if text[0] + text[-1] == "[]" else text
        parts = re.split(r",|\s+", inside.strip())
        if not all(re.fullmatch(r"[-+]?[0-9]{1,18}", part) for part in parts):
            raise ValueError(f"-{name} takes whole numbers of up to 18 digits, not '{text}'")
        values = list(map(int, parts))
        if least is not None and min(values) < least:
            raise ValueError(f"-{name} must be at least {least}, not {min(values)}")
        return values

    def integer(self, name: str, default: int | None = None, least: int = 0) -> int:
        text = self._values.get(name)
        value, *more = self.integers(name, None if default is None else [default], least)
        if more:
            raise ValueError(f"-{name} takes one whole number, without separators, not '{text}'")
        return value

    def truths(self, name: str, default: list[bool]) -> list[bool]:
        if (text := self.text(name)) is None:
            return default
        if text.lower() not in ("true", "false", "1", "0"):
            raise ValueError(f"-{name} must be true or false, not '{text}'")
        return [text.lower() in ("true", "1")]

    def types(self, usual: Iterable[str] = FLOAT_NAMES) -> list[str]:
        """An omitted type stands for all the usual ones."""
        return [type_named(text)] if (text := self.text("t")) else list(usual)

    def out_type(self) -> str | None:
        return (text := self.text("out_datatype")) and type_named(text)

    def finish(self) -> None:
        known = {name.lower(): name for name in self._asked}
        for name in self._values:
            close = [known[match] for match in difflib.get_close_matches(name.lower(), known, 1)]
            raise ValueError(f"-{name} is not supported" + "".join(f"; is it -{c}?" for c in close))
