"""As much of a vLLM worker as runs without a GPU.

vLLM's own ROCm platform decides everything. Only AMD's management library is a stand-in, and
tensors are on the CPU, where Triton's interpreter runs vLLM's kernels and the simulator ours.
"""

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

ARCH = os.environ.get("ARCH", "gfx942")
HEADS, KV_HEADS, SIZE, LONGEST, PAGES = 4, 2, 64, 256, 24
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": HEADS * SIZE,
    "intermediate_size": 128,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 1,
    "max_position_embeddings": LONGEST,
    "vocab_size": 128,
}


def pretend_to_be_rocm():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["HIP_VISIBLE_DEVICES"] = ""  # or vLLM, finding no driver, would turn Triton off
    amdsmi = sys.modules["amdsmi"] = mock.MagicMock(AmdSmiException=RuntimeError, __spec__=None)
    amdsmi.amdsmi_get_processor_handles.return_value = [0]
    card = {"target_graphics_version": ARCH, "device_id": "0x0", "market_name": "simulated"}
    amdsmi.amdsmi_get_gpu_asic_info.return_value = card
    amdsmi.amdsmi_get_gpu_memory_total.return_value = 64 << 30
    from vllm.platforms import current_platform

    assert current_platform.is_rocm()
    type(current_platform).device_type = "cpu"
    type(current_platform).dispatch_key = "CPU"
    type(current_platform).is_pin_memory_available = staticmethod(lambda: False)


def write_model(**changes):
    folder = Path("model")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODEL | changes))
    return folder


def configure(options, **changes):
    """vLLM's configuration for `vllm serve MODEL OPTIONS`."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    fixed = ["--model", str(write_model(**changes)), "--skip-tokenizer-init", "--enforce-eager"]
    args = parser.parse_args([*fixed, *options.split()])
    return EngineArgs.from_cli_args(args).create_engine_config()


@contextlib.contextmanager
def loading(config):
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield


class Worker:
    """One of vLLM's attention layers, with its cache and its metadata builder."""

    NAME = "model.layers.0.attn"

    def __init__(self, config, layout="LBNHC", size=SIZE, **options):
        from vllm.model_executor.layers.attention import Attention
        from vllm.platforms import current_platform
        from vllm.v1 import kv_cache_interface as caches

        self.config, self.size = config, size
        config.compilation_config.static_forward_context.clear()
        with loading(config):
            self.layer = Attention(
                HEADS, size, size**-0.5, KV_HEADS,
                cache_config=config.cache_config, prefix=self.NAME, **options,
            )  # fmt: skip
            current_platform.update_block_size_for_backend(config)
            self.page = config.cache_config.block_size
            spec = caches.AttentionSpec(
                block_size=self.page,
                num_kv_heads=KV_HEADS,
                head_size=size,
                dtype=self.layer.kv_cache_torch_dtype,
                kv_quant_mode=caches.get_kv_quant_mode(self.layer.kv_cache_dtype),
            )
            builder = self.layer.get_attn_backend().get_builder_cls()
            self.builder = builder(spec, [self.NAME], config, torch.device("cpu"))
        # The second of two layers, so that the layouts differ. 0x7F is NaN but in fnuz and bf16.
        order = caches.KVCacheLayout[layout]
        strides = caches.compute_layout_strides(spec, PAGES, 2, order)
        raw = torch.full((2 * PAGES * spec.page_size_bytes,), 0x7F, dtype=torch.int8)
        place = caches.KVCacheTensor(len(raw), ["other", self.NAME], *strides[:2])
        self.layer.kv_cache = caches.create_kv_cache_views(raw, spec, PAGES, order, place)[1]
        pages = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0))
        self.table = pages.int().view(-1, -(-LONGEST // 64))
        self.lengths = [0] * len(self.table)

    def step(self, counts, q, k, v, padding=0, **more):
        """Sequence i gains counts[i] tokens. `padding` rows are added, as for a captured graph."""
        from vllm.forward_context import set_forward_context
        from vllm.v1.attention.backend import CommonAttentionMetadata

        slots = []
        for seq, count in enumerate(counts):
            positions = torch.arange(self.lengths[seq], self.lengths[seq] + count)
            pages = self.table[seq, positions // self.page].long()
            slots.append(pages * self.page + positions % self.page)
            self.lengths[seq] += count
        slots = torch.cat([*slots, torch.full((padding,), -1)])
        starts = torch.tensor([0, *itertools.accumulate([*counts, *[0] * padding])]).int()
        lengths = torch.tensor([*self.lengths[: len(counts)], *[0] * padding]).int()
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            num_reqs=len(lengths),
            num_actual_tokens=len(slots),
            max_query_len=max(counts),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[: len(lengths)],
            slot_mapping=slots,
            **more,
        )
        # As a model has them: slices of one projection.
        fused = torch.cat([x.flatten(1) for x in (q, k, v)], 1)
        fused = torch.cat([fused, fused.new_zeros(padding, fused.shape[1])])
        parts = fused.split([n * self.size for n in (HEADS, KV_HEADS, KV_HEADS)], 1)
        metadata = {self.NAME: self.builder.build(0, common)}
        with set_forward_context(metadata, self.config, slot_mapping={self.NAME: slots}):
            return self.layer(*parts)[: len(q)].view(q.shape)


class LatentWorker:
    """One of vLLM's MLA layers, over a cache of random numbers. Its writer needs a GPU."""

    NAME = "model.layers.0.attn"
    SHAPE = (("kv_lora_rank", 512), ("qk_nope_head_dim", 128), ("qk_rope_head_dim", 64))

    def __init__(self, options):
        from vllm.model_executor.layers.attention import MLAAttention
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend
        from vllm.v1.kv_cache_interface import AttentionSpec

        shape = dict(self.SHAPE, v_head_dim=128, q_lora_rank=None)
        kind = {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
        config = configure(options, num_key_value_heads=HEADS, **kind, **shape)
        with loading(config):
            self.layer = MLAAttention(
                HEADS,
                192**-0.5,
                kv_b_proj=torch.nn.Linear(512, HEADS * 256, bias=False),
                cache_config=config.cache_config,
                prefix=self.NAME,
                prefill_backend_cls=CPUSDPAMLAPrefillBackend,
                **shape,
            )
            dtype = current_platform.fp8_dtype() if "fp8" in options else torch.float16
            spec = AttentionSpec(block_size=64, num_kv_heads=1, head_size=576, dtype=dtype)
            builder = self.layer.get_attn_backend().get_builder_cls()
            self.builder = builder(spec, [self.NAME], config, torch.device("cpu"))
        self.cache = torch.randn(PAGES, 64, 576).to(dtype)
        self.table = torch.randperm(PAGES).int().view(-1, 4)

    def decode(self, q, lengths):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        starts, lengths = torch.arange(len(q) + 1).int(), torch.tensor(lengths).int()
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(q),
            num_actual_tokens=len(q),
            max_query_len=1,
            max_seq_len=int(lengths.max()),
            block_table_tensor=self.table[: len(q)],
            slot_mapping=torch.full((len(q),), -1),
        )
        metadata = self.builder.build(0, common)
        return self.layer.impl.forward_mqa(
            q.split([512, 64], -1), self.cache, metadata, self.layer
        )[0]
