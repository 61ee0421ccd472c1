"""A model's attention layers, from its config.json and the command line."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Model:
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: str = "float16"
    cache_dtype: str | None = None
    window: int = 0
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False

    def split(self, ranks: int) -> Model:
        """What one of `ranks` GPUs sees. With fewer kv heads than GPUs, those are repeated."""
        if self.heads % ranks or (self.kv_heads % ranks and ranks % self.kv_heads):
            raise ValueError(
                f"{self.heads} heads and {self.kv_heads} kv heads cannot be split {ranks} ways"
            )
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))


def make_model(config: Path | None, chosen: Mapping[str, Any]) -> Model:
    """`chosen` holds fields of `Model`, which override the file's."""
    known = (_read(config) if config else {}) | dict(chosen)
    for name in ("heads", "head_size"):
        if name not in known:
            source = f"{config} does not say" if config else "there is no config.json"
            raise ValueError(f"{source}: give --{name.replace('_', '-')}")
    return Model(**{"kv_heads": known["heads"], "value_size": known["head_size"]} | known)


def _read(path: Path) -> dict[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    try:
        outer = json.loads(file.read_bytes())
        return _attention_of(
            outer | {k: v for k, v in (outer.get("text_config") or {}).items() if v}
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is no model's config.json: {error}") from None


def _attention_of(config: Mapping[str, Any]) -> dict[str, Any]:
    def size(*names: str) -> int:
        """The first of these that is set, else 0."""
        for name in filter(config.get, names):
            if type(config[name]) is not int or config[name] < 0:
                raise ValueError(f"'{name}' is {config[name]!r}")
            return int(config[name])
        return 0

    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads")
    width = size("hidden_size", "n_embd", "d_model")
    latent = size("qk_nope_head_dim") and size("qk_nope_head_dim") + size("qk_rope_head_dim")
    single = config.get("multi_query") and not config.get("new_decoder_architecture")
    dtype = config.get("dtype") or config.get("torch_dtype")
    found = {
        "heads": heads,
        "kv_heads": 1 if single else size("num_key_value_heads", "num_kv_heads"),
        "head_size": latent or size("head_dim", "d_kv") or (heads and width // heads),
        "value_size": size("v_head_dim"),
        "dtype": dtype == "bfloat16" and dtype,  # servers run float32 models in float16
        "window": config.get("use_sliding_window", True) and size("sliding_window"),
        "softcap": float(config.get("attn_logit_softcapping") or 0),
        "alibi": bool(config.get("alibi")) or config.get("model_type") in ("bloom", "mpt"),
        "sinks": config.get("model_type") == "gpt_oss",
    }
    return {name: value for name, value in found.items() if value}
