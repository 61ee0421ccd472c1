"""The back end inside the real vLLM. `run` starts this in vLLM's environment, without pytest."""

import multiprocessing
import os
import subprocess
import sys
import unittest
from pathlib import Path
from unittest import mock

import torch
from server import (
    ARCH,
    HEADS,
    KV_HEADS,
    SIZE,
    LatentWorker,
    Worker,
    configure,
    pretend_to_be_rocm,
    write_model,
)

OURS = "--attention-backend MEMHAMMER"
# The new tokens of each sequence: prefill, decode, a mixed batch with a new prompt, and drafts.
STEPS = ([70, 20], [1, 1], [1, 30, 12], [3, 3, 3])
MEMHAMMER = Path(sys.executable).with_name("memhammer")


def expected(q, k, v, window=None, softcap=None, slopes=None, sinks=None, causal=True, spans=()):
    """For one sequence, whose queries are its last tokens."""
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 0) for x in (k, v))
    keys = torch.arange(k.shape[1])
    queries = keys[-q.shape[1] :, None]
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    if slopes:
        scores += torch.tensor(slopes)[:, None, None] * (keys - queries)
    seen = ((keys <= queries) | (not causal)) & ((queries - keys).abs() < (window or len(keys)))
    for first, last in spans:
        seen |= (first <= keys) & (keys <= last) & (first <= queries) & (queries <= last)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(queries), 1)], -1)
    return (scores.softmax(-1)[..., : len(keys)] @ v).transpose(0, 1)


def name_of_backend(config):
    print(config.backend.name)


class Registry(unittest.TestCase):
    def test_registering_adds_a_name_and_nothing_else(self):
        code = """
import sys, torch
from unittest import mock
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends
before = set(Backends.__members__)
with mock.patch.multiple(torch.cuda, _lazy_init=None, device_count=None, is_available=None):
    load_general_plugins()
assert set(Backends.__members__) - before == {"MEMHAMMER", "MEMHAMMER_MLA"}
assert not any(backend.is_overridden() for backend in Backends)
assert not {"tvm", "memhammer.kernels._integrations.vllm_backend"} & set(sys.modules)
import tilelang, tvm
assert "tilelang" in tvm.__file__
"""
        subprocess.run([sys.executable, "-c", code], check=True, timeout=600)

    def test_it_is_used_only_if_chosen(self):
        self.assertNotEqual(Worker(configure("")).layer.backend.name, "MEMHAMMER")
        worker = Worker(configure(OURS.lower()))
        self.assertEqual((worker.layer.backend.name, worker.page), ("MEMHAMMER", 64))

    def test_a_spawned_worker_can_read_the_choice_before_it_loads_plugins(self):
        config = configure(OURS).attention_config
        worker = multiprocessing.get_context("spawn").Process(target=name_of_backend, args=[config])
        worker.start()
        worker.join(600)
        self.assertEqual(worker.exitcode, 0)

    def test_vllm_refuses_the_rest_at_start_up(self):
        for options, layer, model, reason in (
            ("--dtype float32", {}, {}, "dtype not supported"),
            ("--kv-cache-dtype fp8_e5m2", {}, {}, "kv_cache_dtype"),
            ("--kv-cache-dtype int8_per_token_head", {}, {}, "kv_cache_dtype"),
            ("--block-size 8", {}, {}, "block_size"),
            ("", {"size": 36}, {}, "head_size"),
            ("", {"size": 640}, {}, "head_size"),
            ("", {}, {"rswa_window": 16}, "R-SWA"),
            ('--diffusion-config {"canvas_length":8}', {}, {}, "diffusion"),
        ):
            with self.subTest(reason), self.assertRaisesRegex(ValueError, f"MEMHAMMER.*{reason}"):
                Worker(configure(f"{OURS} {options}", **model), **layer)


class Forward(unittest.TestCase):
    def serve(self, worker, steps=STEPS, tolerance=4e-3, stored=lambda k, v: (k, v), **options):
        """Runs vLLM's layer, which first writes the cache, and compares each step's output."""
        import memhammer as mh

        dtype, seed = worker.config.model_config.dtype, torch.Generator().manual_seed(1)
        history, kernels = {}, []
        more = {"causal": options.get("causal", True)}
        if "spans" in options:
            more["mm_req_doc_ranges"] = dict.fromkeys(range(3), options["spans"])
        for counts in steps:
            shapes = [(sum(counts), n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)]
            q, k, v = (torch.randn(shape, generator=seed).to(dtype) for shape in shapes)
            with mh.simulate(ARCH) as run:
                out = worker.step(counts, q, k, v, padding=2 * (max(counts) == 1), **more)
            kernels.append({launch.kernel for launch in run.launches})
            parts = (x.split(counts) for x in (q, *stored(k, v), out))
            for seq, (queries, *new, got) in enumerate(zip(*parts, strict=True)):
                history.setdefault(seq, []).append(new)
                want = expected(
                    queries, *map(torch.cat, zip(*history[seq], strict=True)), **options
                )
                torch.testing.assert_close(got.double(), want, atol=tolerance, rtol=tolerance)
        return kernels

    def test_prefill_decode_and_mixed_batches(self):
        prefill, decode, *_ = self.serve(Worker(configure(OURS)))
        self.assertTrue(prefill and decode and prefill != decode)

    def test_the_reference_is_what_vllms_own_back_end_computes(self):
        config, sinks = configure("--attention-backend TRITON_ATTN"), torch.randn(HEADS)
        worker = Worker(config, per_layer_sliding_window=24, logits_soft_cap=3.0, sinks=sinks)
        kernels = self.serve(worker, [[40, 5], [9, 1]], window=24, softcap=3.0, sinks=sinks)
        self.assertFalse(any(kernels))

    def test_each_cache_layout(self):
        from vllm.v1.kv_cache_interface import KVCacheLayout

        config = configure(OURS)
        for layout in KVCacheLayout:
            with self.subTest(layout.name):
                self.serve(Worker(config, layout.name), [[66, 2]])

    def test_an_fp8_cache(self):
        worker = Worker(configure(f"{OURS} --kv-cache-dtype fp8"))
        worker.layer._k_scale.fill_(0.5)
        worker.layer._v_scale.fill_(0.25)
        fp8 = worker.layer.impl.fp8_dtype

        def write(layer, k, v, cache, slots):
            """Triton's interpreter does not round to fp8 as a GPU does."""
            rows = torch.cat([k / 0.5, v / 0.25], -1).to(fp8).view(cache.dtype)[slots >= 0]
            cache[slots[slots >= 0] // worker.page, :, slots[slots >= 0] % worker.page] = rows

        def stored(k, v):
            return ((x / scale).to(fp8).double() * scale for x, scale in ((k, 0.5), (v, 0.25)))

        with mock.patch.object(worker.layer.impl, "do_kv_cache_update", write):
            self.serve(worker, stored=stored)

    def test_bfloat16_with_a_window_softcap_and_sinks(self):
        config, sinks = configure(f"{OURS} --dtype bfloat16"), torch.randn(HEADS)
        worker = Worker(config, per_layer_sliding_window=24, logits_soft_cap=3.0, sinks=sinks)
        self.serve(worker, tolerance=2e-2, window=24, softcap=3.0, sinks=sinks)

    def test_alibi_on_small_pages(self):
        slopes = [0.5, 0.25, 0.125, 0.0625]
        worker = Worker(configure(f"{OURS} --block-size 16"), alibi_slopes=slopes)
        self.serve(worker, [[40, 20], [1, 1]], slopes=slopes)

    def test_cross_attention_and_an_encoder(self):
        for kind in ("encoder_decoder", "encoder_only"):
            with self.subTest(kind):
                self.serve(Worker(configure(OURS), attn_type=kind), [[40, 1, 21]], causal=False)

    def test_an_images_tokens_see_each_other(self):
        worker = Worker(configure(OURS, is_mm_prefix_lm=True))
        self.serve(worker, [[40, 35], [1, 1]], spans=[(3, 17), (20, 33)])

    def test_a_fused_fp8_output(self):
        from vllm.model_executor.layers.quantization.utils import quant_utils

        import memhammer as mh

        worker = Worker(configure(OURS))
        impl, forward = worker.layer.impl, worker.layer.impl.forward
        self.assertTrue(impl.fused_output_quant_supported(quant_utils.kFp8StaticTensorSym))
        self.assertFalse(impl.fused_output_quant_supported(quant_utils.kNvfp4Dynamic))

        def fused(*args, output, **_):
            """The call as vLLM's compilation pass rewrites it."""
            narrow = torch.empty_like(output, dtype=impl.fp8_dtype)
            forward(*args, output=narrow, output_scale=torch.full((1, 1), 0.05))
            output.copy_(narrow.float() * 0.05)

        q, k, v = (torch.randn(30, n, SIZE).half() for n in (HEADS, KV_HEADS, KV_HEADS))
        with mock.patch.object(impl, "forward", fused), mh.simulate(ARCH):
            out = worker.step([30], q, k, v)
        torch.testing.assert_close(out.double(), expected(q, k, v), atol=4e-3, rtol=2**-4)

    def test_batch_invariance(self):
        """A sequence gets the same bits alone and whole as in pieces beside another."""
        import memhammer as mh

        tokens = [torch.randn(160, n, SIZE).half() for n in (HEADS, KV_HEADS, KV_HEADS)]
        with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"), mh.simulate(ARCH):
            whole = Worker(configure(OURS)).step([150], *(x[:150] for x in tokens))
            worker, pieces = Worker(configure(OURS)), []
            for first, end in ((0, 100), (100, 149), (149, 150)):
                given = (torch.cat([x[first:end], x[150:155]]) for x in tokens)
                pieces.append(worker.step([end - first, 5], *given)[:-5])
        self.assertTrue(torch.equal(whole, torch.cat(pieces)))

    def test_latent_decode(self):
        import memhammer as mh

        for cache_dtype, scale in (("auto", 1.0), ("fp8", 0.5)):
            worker = LatentWorker(f"{OURS}_MLA --kv-cache-dtype {cache_dtype}")
            worker.layer._k_scale.fill_(scale)
            q, lengths = torch.randn(2, HEADS, 576).half(), [130, 7]
            with self.subTest(cache_dtype), mh.simulate(ARCH):
                out = worker.decode(q, lengths)
                for seq, length in enumerate(lengths):
                    k = worker.cache.double()[worker.table[seq]].flatten(0, 1)[:length] * scale
                    want = (q[seq].double() @ k.T * worker.layer.scale).softmax(-1) @ k[:, :512]
                    torch.testing.assert_close(out[seq].double(), want, atol=4e-3, rtol=4e-3)

    def test_tilelang_shares_the_process(self):
        import tilelang  # noqa: F401

        from memhammer.definition import child

        child.stop_children()
        self.serve(Worker(configure(f"{OURS} --block-size 32")), [[1]])


class Bundles(unittest.TestCase):
    def test_precompile_builds_what_the_server_calls(self):
        import memhammer as mh
        from memhammer.runtime import bundle

        options = "--kv-cache-dtype fp8 --dtype bfloat16 --block-size 48"
        command = [MEMHAMMER, "precompile", write_model(), "--vllm", *options.split()]
        subprocess.run([*command, "--arch", ARCH, "-o", "bundle"], check=True, timeout=600)
        self.addCleanup(bundle.LOADED.clear)
        alone = {"MEMHAMMER_BUNDLE": "bundle", "MEMHAMMER_COMPILER": "none"}
        with (
            mock.patch.dict(os.environ, alone, MEMHAMMER_CACHE_MB="0"),
            mh.simulate(ARCH, lambda *_: None) as run,
        ):
            worker = Worker(configure(f"{OURS} {options}"))
            worker.layer.impl.do_kv_cache_update = lambda *_: None
            for counts in STEPS:
                shapes = [(sum(counts), n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)]
                worker.step(counts, *(torch.zeros(shape).bfloat16() for shape in shapes))
        self.assertGreaterEqual(len(run.launches), len(STEPS))


if __name__ == "__main__":
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_NO_USAGE_STATS"] = os.environ["HF_HUB_OFFLINE"] = "1"
    pretend_to_be_rocm()
    unittest.main(verbosity=2)
