"""unified_attention's results and refusals, on the simulator and the emulator."""

import inspect
import os
from dataclasses import replace

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.arch import AMD_FAMILIES
from tests.kernels.attention.edge_cases import CASES
from tests.kernels.batches import TOLERANCE, Batch, random_batch
from tests.support import ARCHS, emulator

# Set this to run every case on every executor, and many more random batches.
THOROUGH = bool(os.environ.get("MEMHAMMER_THOROUGH"))


def run(arguments, arch="gfx942", launcher=None):
    with mh.simulate(arch, launcher) as simulation:
        kernels.unified_attention(**arguments, decode=False)
    return simulation


def check(batch, arch="gfx942", launcher=None):
    built = batch.build()
    run(built.arguments, arch, launcher)
    built.check()


@pytest.mark.parametrize(
    ("arch", "emulated"),
    [("gfx942", False), ("gfx1151", False)]
    + [(arch, True) for arch in ("gfx942", "gfx1151", "gfx1201") if THOROUGH],
)
def test_reference_cases(arch, emulated):
    """Unless thorough, the two wave sizes take turns."""
    cases = list(CASES.items())
    for name, case in cases if THOROUGH else cases[ARCHS.index(arch) :: 2]:
        arguments, want = case.build()
        run(arguments, arch, emulator() if emulated else None)
        assert (arguments["out"] - want).abs().max() < TOLERANCE[case.dtype], name


@pytest.mark.parametrize("arch", AMD_FAMILIES if THOROUGH else ["gfx1151"])
def test_machine_code(arch):
    check(Batch(((19, 50), (1, 33)), heads=2, kv_heads=1, size=64), arch, emulator())


@pytest.mark.parametrize("size", [64, 96, 128, 192, 256, 512] if THOROUGH else [128, 256])
@pytest.mark.parametrize("arch", [*AMD_FAMILIES, "gfx908", "gfx906"])
def test_each_tiles_steady_loop_as_machine_code(arch, size):
    """Only a long walk reaches that loop, and only large heads keep data in CDNA's AGPRs."""
    batch = Batch(((9, 450),), heads=2, kv_heads=1, size=size, scale=size**-0.5)
    check(replace(batch, dtype=torch.bfloat16 if size % 128 else torch.float16), arch, emulator())


@pytest.mark.parametrize("seed", range(90 if THOROUGH else 4))
def test_random_shapes_layouts_and_options(seed):
    archs = (*ARCHS, "gfx1201", "gfx950", "sm_80")
    check(random_batch(seed), archs[seed % len(archs)])


@pytest.mark.parametrize(
    "batch",
    [
        Batch(((2, 20), (1, 3)), heads=136, kv_heads=1, size=16),
        Batch(layout="any", size=16, fp8=torch.float8_e4m3fnuz, qq_bias=True, alibi="sqrt"),
        Batch(scale=0.0),
        Batch(scale=-0.2),
        Batch(((9, 4), (3, 0), (0, 7), (2, 40))),
    ],
    ids=["group beyond a tile", "any strides", "zero scale", "negative scale", "too few keys"],
)
def test_unusual_batches(batch):
    check(batch)


def test_tiles_outside_the_window_are_never_looked_up():
    built = Batch(((3, 200),), window=20).build()
    built.arguments["block_table"][:, :11] = 1 << 30
    run(built.arguments)
    built.check()


def test_wild_lengths_stay_inside_the_tensors():
    """The simulator raises on any access outside a tensor."""
    built = Batch().build()
    built.arguments["seqused_k"][1] = (1 << 31) - 1
    built.arguments["cu_seqlens_q"][2] = 1000
    run(built.arguments)
    assert (built.arguments["out"] - built.want)[:21].abs().max() < TOLERANCE[torch.float16]


def test_padding_rows_stay_untouched():
    built = Batch().build()
    built.arguments["seqused_k"] = built.arguments["seqused_k"][:1]
    run(built.arguments)
    assert built.arguments["out"].isnan().all(2).all(1).tolist() == [False] * 21 + [True]


def test_empty_batches_and_caches():
    arguments = Batch().build().arguments
    run(arguments | {"seqused_k": arguments["seqused_k"][:0]})
    assert arguments["out"].isnan().all()
    run(arguments | {name: arguments[name][:0] for name in "kv"})
    assert not arguments["out"].any()


def test_one_program_serves_every_batch_and_option_value():
    first = Batch(window=5, softcap=30.0)
    second = replace(first, lengths=((2, 9),) * 3, heads=2, kv_heads=1, window=7, softcap=9.0)
    launches = [run(b.build().arguments).launches[-1] for b in (first, replace(second, scale=1.0))]
    assert launches[0].binary is launches[1].binary


def test_launch_hints_change_nothing():
    built = Batch().build()
    scratch = torch.zeros(4)
    hints = {"seq_threshold_3D": 8, "num_par_softmax_segments": 16, "use_td": True}
    hints |= {f"softmax_segm_{name}": scratch for name in ("output", "max", "expsum")}
    run(built.arguments | hints | {"max_seqlen_k": 1, "window_aware_segments": False})
    built.check()


def test_the_signature_is_vllms():
    positional = [
        p.name
        for p in inspect.signature(kernels.unified_attention).parameters.values()
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert len(positional) == 36
    assert positional[3:6] == ["out", "cu_seqlens_q", "max_seqlen_q"]
    assert positional[21:25] == ["alibi_slopes", "output_scale", "qq_bias", "sinks"]


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda q: q.float()),
        ("q", lambda q: q[0]),
        ("q", lambda q: q.numpy()),
        ("q", misaligned),
        ("k", lambda k: k.bfloat16()),
        ("k", lambda k: k[..., :16]),
        ("k", lambda k: k.to("meta")),
        ("v", lambda v: v[:, :8]),
        ("v", misaligned),
        ("out", lambda out: out[1:]),
        ("out", lambda out: out[:1].expand_as(out)),
        ("cu_seqlens_q", lambda starts: starts[:-1]),
        ("seqused_k", lambda lengths: lengths.long()),
        ("block_table", lambda table: table[:1]),
        ("block_table", lambda table: None),
        ("softmax_scale", lambda _: float("nan")),
        ("window_size", lambda _: 5),
        ("causal", lambda _: torch.ones(2, dtype=torch.int32)),
        ("sinks", lambda _: torch.zeros(3)),
        ("alibi_slopes", lambda _: torch.zeros(4, dtype=torch.int32)),
        ("output_scale", lambda _: torch.ones(1).int()),
        ("mm_prefix_range", lambda _: torch.zeros(2, 1, 2)),
        ("kv_quant_mode", lambda _: 2),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(name, spoil):
    arguments = Batch().build().arguments
    with pytest.raises((ValueError, TypeError), match=f"'{name}'"):
        run(arguments | {name: spoil(arguments.get(name))})
    assert arguments["out"].isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_lookback": 16, "window_size": (15, 0)},
        {"rswa_window": 4, "rswa_prefix_lens": torch.zeros(2)},
        {"k_descale": None, "kv_quant_mode": 1},
    ],
)
def test_bad_combinations_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        run(Batch().build().arguments | options)


def test_a_cpu_tensor_points_at_the_simulator():
    with pytest.raises(ValueError, match="simulate"):
        kernels.unified_attention(**Batch().build().arguments)


def test_queries_keys_and_values_of_a_pretrained_model():
    transformers = pytest.importorskip("transformers")
    name, layers = "HuggingFaceTB/SmolLM2-135M-Instruct", []

    def capture(module, q, k, v, *args, **kwargs):
        layers.append([x[0].transpose(0, 1).half() for x in (q, k, v)])
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("capture", capture)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(
            name, attn_implementation="capture", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"the model is unavailable: {error}")
    text = "The tide went out at noon, and the boats lay on their sides until it came back. " * 3
    with torch.no_grad():
        model(tokenizer(text, return_tensors="pt").input_ids[:, :48])
    for q, k, v in layers[::14]:
        want = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1).double() for x in (q, k, v)), is_causal=True, enable_gqa=True
        )
        pages = [x.contiguous().view(3, 16, *x.shape[1:]).flip(0) for x in (k, v)]
        batch = [torch.tensor(x, dtype=torch.int32) for x in ([0, 48], [48], [[2, 1, 0]])]
        out = torch.empty_like(q)
        with mh.simulate("gfx1151"):
            kernels.unified_attention(
                *(q, *pages, out, batch[0], 48, batch[1], 48, q.shape[2] ** -0.5, True),
                *((-1, -1), batch[2], 0, None, None, None),
            )
        torch.testing.assert_close(out.double(), want.transpose(0, 1), rtol=2e-3, atol=4e-3)
