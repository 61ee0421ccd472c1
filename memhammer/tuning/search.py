"""Which tiles the tuner tries, and which of them wins."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from memhammer.tuning import tuned
from memhammer.tuning.estimates import Estimate

_NOISE = 0.01  # a time must be shorter by this share to count as better


@dataclass(frozen=True)
class Outcome:
    """A candidate was timed, or estimated, or else it has a fault."""

    tiles: Any
    microseconds: float | None = None
    estimate: Estimate | None = None
    fault: str | None = None

    @property
    def rank(self) -> tuple[float, ...]:
        """Less is better."""
        if self.fault:
            return (1,)
        return (0, *self.estimate.rank) if self.estimate else (0, self.microseconds or 0)

    def beats(self, other: Outcome) -> bool:
        if self.microseconds and other.microseconds:
            return self.microseconds < other.microseconds * (1 - _NOISE)
        return self.rank < other.rank


@dataclass
class Search:
    """For one problem. Each better candidate is stored at once, so an interruption loses none."""

    question: tuned.Question
    card: str | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    best: Outcome | None = None
    is_stored: bool = False

    def candidates(self, limit: int | None = None) -> list[Any]:
        """What is in use now comes first, so that only something better can take its place."""
        return list(self.question.candidates[:limit])

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if not outcome.fault and (self.best is None or outcome.beats(self.best)):
            self.best = outcome
            time = outcome.microseconds
            self.is_stored = tuned.store(self.question, outcome.tiles, time, self.card)
