"""The parts of the vLLM back end that need no vLLM. tests/real_vllm checks the rest."""

import enum
import json
import pickle
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import memhammer as mh
from memhammer.cli import main
from memhammer.deploy import precompile
from memhammer.deploy.recording import recording
from memhammer.kernels._integrations.vllm_layer import Batch, Layer

CONFIG = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
FP8_CHECKPOINT = {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}


def entry_point():
    project = (Path(mh.__file__).parents[1] / "pyproject.toml").read_text()
    return pkgutil.resolve_name(re.search(r'general_plugins"]\nmemhammer = "(.*)"', project)[1])


def test_registering_is_repeatable_and_survives_pickling(monkeypatch):
    class Backends(enum.Enum):
        @classmethod
        def register(cls, name, path):
            assert name not in cls._member_map_
            return cls._member_map_.setdefault(name, type("Member", (), {"path": path})())

    registry = SimpleNamespace(AttentionBackendEnum=Backends)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", registry)
    entry_point()()
    member = Backends["MEMHAMMER"]
    entry_point()()
    assert dict(Backends.__members__) == {"MEMHAMMER": member, "MEMHAMMER_MLA": mock.ANY}
    saved = pickle.dumps(member)
    Backends._member_map_.clear()
    assert pickle.loads(saved).path == member.path
    registry.AttentionBackendEnum = enum.Enum("Older", ["CUSTOM"])
    entry_point()()
    assert list(registry.AttentionBackendEnum.__members__) == ["CUSTOM"]


def batch_of(counts, keys=None, width=3):
    return Batch(
        query_start_loc=torch.tensor([0, *counts]).cumsum(0).int(),
        seq_lens=torch.tensor(keys or counts).int(),
        block_table=torch.zeros(len(counts), width).int(),
        max_query_len=max(counts),
        max_seq_len=max(keys or counts),
    )


def test_an_encoder_sees_both_ways_within_its_window():
    counts = [21, 1, 9]
    q, k, v = torch.randn(31, 6, 32, generator=torch.Generator().manual_seed(0)).half().chunk(3, 1)
    out = torch.empty_like(q)
    with mh.simulate("gfx942"):
        Layer(0.2, window=5).encode(q, k, v, out, batch_of(counts))
    sequence = torch.arange(3).repeat_interleave(torch.tensor(counts))
    seen = (sequence == sequence[:, None]) & (
        (torch.arange(31) - torch.arange(31)[:, None]).abs() < 5
    )
    heads = (x.double().transpose(0, 1) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=0.2)
    torch.testing.assert_close(out.double(), want.transpose(0, 1), atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    ("config", "options", "arch", "dtype", "fp8", "page", "heads"),
    [
        ({"torch_dtype": "float32"}, "", "gfx1030", torch.bfloat16, None, 64, (8, 2)),
        ({}, "--dtype half --kv-cache-dtype fp8 -tp 4", "gfx942", torch.half, "fnuz", 64, (2, 1)),
        (FP8_CHECKPOINT, "--dtype half --block-size 48", "gfx906", torch.half, "fn", 48, (8, 2)),
    ],
)
def test_precompile_covers_a_server_with_those_options(
    tmp_path, monkeypatch, config, options, arch, dtype, fp8, page, heads
):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
    monkeypatch.setattr(precompile, "_compiled", lambda jobs: [])
    command = ["precompile", str(tmp_path), "--vllm", "--arch", arch, "-o", str(tmp_path / "b")]
    assert main([*command, *options.split()]) == 0
    layer = Layer(0.1, fp8=fp8 and getattr(torch, f"float8_e4m3{fp8}"), scales=torch.ones(3, 1))
    cache = torch.empty(5, page, heads[1], 64, dtype=torch.uint8 if fp8 else dtype).transpose(1, 2)
    needed = {}
    with recording(arch, needed):
        for counts in ([1] * 5, [4, 4], [40], [700, 1, 1], [3000, 3000]):
            q = torch.empty(sum(counts), heads[0] + 4, 32, dtype=dtype)[:, : heads[0]]
            batch = batch_of(counts, [n + 5000 for n in counts], width=200)
            layer.attend(q, *layer.split(cache), torch.empty(q.shape, dtype=dtype), batch)
    assert needed and needed.keys() <= precompile._WANTED.keys()


def test_precompile_covers_images_fused_outputs_invariance_and_mla(tmp_path, monkeypatch):
    def check(config, options, serve):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
        command = ["precompile", str(tmp_path), "--vllm", "--dtype", "half", "--arch", "gfx950"]
        assert main([*command, "-o", str(tmp_path / "b"), *options.split()]) == 0
        with recording("gfx950", needed := {}):
            serve()
        assert needed and needed.keys() <= precompile._WANTED.keys()

    monkeypatch.setattr(precompile, "_compiled", lambda jobs: [])
    layer, batch = Layer(0.1, window=9, is_batch_invariant=True), batch_of([30, 1])
    batch.mm_prefix_range_tensor = torch.zeros(2, 1, 2).int()
    q, cache = torch.empty(31, 8, 32).half(), torch.empty(5, 2, 64, 64).half()
    operands = q, *layer.split(cache), q.to(torch.float8_e4m3fn), batch, torch.ones(1, 1)
    images = {"is_mm_prefix_lm": True, "sliding_window": 9}
    check(images, "--batch-invariant --fuse-attn-quant", lambda: layer.attend(*operands))
    latent = torch.empty(6, 8, 576).half(), torch.empty(5, 64, 576).half(), 512, batch_of([3, 3])
    mla = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    check(mla, "", lambda: Layer(0.1).attend_latent(*latent))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--kv-cache-dtype fp8", "add --vllm"),
        ("--vllm --cache-dtype float8_e5m2", "vLLM picks"),
        ("--vllm --block-size 24", "multiple of 16"),
        ("--vllm --dtype half --kv-cache-dtype bfloat16", "differs from the model's"),
    ],
)
def test_precompile_refuses_what_no_server_would_do(tmp_path, capsys, options, message):
    model = ["--heads", "4", "--head-size", "64", "--arch", "gfx942", "-o", str(tmp_path / "b")]
    assert main(["precompile", *model, *options.split()]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
