"""What a run found, and the JSON file that holds it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from memhammer.benchmarks.workloads import CEILINGS, Workload

FORMAT = 1
OURS = "memhammer"
PEERS = {
    "sdpa_flash": "SDPA flash",
    "sdpa_cudnn": "SDPA cuDNN",
    "flashinfer_fa2": "FlashInfer FA2",
    "flashinfer_fa3": "FlashInfer FA3",
    "flex": "FlexAttention",
    "vllm": "vLLM",
    "vllm_2d": "vLLM 2D",
    "vllm_3d": "vLLM 3D",
    "torch_compile": "torch.compile",
    "torch_eager": "PyTorch eager",
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
}


@dataclass(frozen=True)
class Score:
    microseconds: float | None = None
    fault: str | None = None  # why it was not timed: a wrong result, or a refusal


@dataclass(frozen=True)
class Result:
    group: str
    name: str
    flops: int
    bytes: int
    scores: Mapping[str, Score]

    @classmethod
    def of(cls, workload: Workload, scores: Mapping[str, Score]) -> Result:
        return cls(workload.group, workload.name, workload.flops, workload.bytes, scores)

    def time(self, contender: str) -> float | None:
        return self.scores.get(contender, Score()).microseconds

    def speedup(self, *peers: str) -> float | None:
        """Our speed as a multiple of the fastest of these peers'."""
        ours, theirs = self.time(OURS), [time for peer in peers if (time := self.time(peer))]
        return min(theirs) / ours if ours and theirs else None


@dataclass(frozen=True)
class Run:
    command: str
    date: str
    card: str
    versions: Mapping[str, str]
    results: list[Result] = field(default_factory=list)

    def groups(self) -> dict[str, list[Result]]:
        names = dict.fromkeys(result.group for result in self.results)
        return {name: [r for r in self.results if r.group == name] for name in names}

    def ceiling(self, group: str) -> float | None:
        """The measured bytes per microsecond that bound this group, if memory does."""
        for result in self.groups().get("ceiling", []):
            if group in CEILINGS and result.name == CEILINGS[group].name:
                time = result.time("torch_eager")
                return result.bytes / time if time else None
        return None

    def to_json(self) -> str:
        """One result on each line."""
        head: dict[str, Any] = {"format": FORMAT} | asdict(self)
        results = ",\n".join(json.dumps(result) for result in head.pop("results"))
        return f'{json.dumps(head)[:-1]}, "results": [\n{results}\n]}}\n'

    @classmethod
    def read(cls, path: Path) -> Run:
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format")) != FORMAT:
                raise ValueError(f"its format is {version}, and this memhammer reads {FORMAT}")
            results = [
                Result(**r | {"scores": {who: Score(**s) for who, s in r["scores"].items()}})
                for r in stored.pop("results")
            ]
            return cls(**stored, results=results)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} holds no results of `memhammer bench`: {error}") from None
