import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import memhammer as mh
from memhammer import kernels
from memhammer.cli import main
from memhammer.deploy.models import Model, make_models
from memhammer.deploy.recording import recording, serve_paged, serve_sharded, serve_transformers
from memhammer.kernels._integrations.huggingface import attend_for_transformers
from memhammer.runtime import bundle, image
from memhammer.runtime.full_check import geometry_of
from memhammer.runtime.tensors import CPU, TensorType

CONFIG = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
# Format 1's container, round a made-up kernel and without tile sizes. Never write it anew.
FORMAT_1 = Path(__file__).with_name("format_1.bundle")
SERVE = """
import sys
import pytest, torch
import memhammer as mh

def attend(arch, queries, dtype=torch.float16):
    q, k = torch.zeros(queries, 4, 32, dtype=dtype), torch.zeros(9, 16, 2, 32, dtype=dtype)
    starts, keys, table = (torch.tensor(x).int() for x in ([0, queries], [99], [range(90)]))
    rest = (starts, queries, keys, 99, 0.1, True, (-1, -1), table, 0.0, None, None, None)
    with mh.simulate(arch, lambda *_: None) as run:
        mh.kernels.unified_attention(q, k, k, q.clone(), *rest)
    assert run.launches[0].binary.startswith(b"\\x7fELF") and "s_endpgm" in run.launches[0].assembly
    return run.launches[0]

if sys.argv[1:]:
    sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
    mh.load_bundle(sys.argv[1])
    with pytest.raises(mh.CompileError, match=r"bundles \\(for gfx942\\) lack .* for gfx1151"):
        attend("gfx1151", 30)
    with pytest.raises(mh.CompileError, match="lack .*bfloat16.*TVM cannot be imported"):
        attend("gfx942", 30, torch.bfloat16)
    with pytest.raises(mh.CompileError, match="report .* needs more than a stored binary"):
        attend("gfx942", 30).report
for queries in (1, 3, 30):
    attend("gfx942", queries)
assert not sys.modules.get("tvm") and "ml_dtypes" not in sys.modules
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    command = ["precompile", str(folder), "--arch", "gfx942:xnack-", "-o", str(folder / "bundle")]
    assert main([*command, "-j", "1", "--block-size", "16"]) == 0
    return folder / "bundle"


@pytest.fixture(autouse=True)
def nothing_stays_loaded(monkeypatch):
    monkeypatch.setattr(bundle, "LOADED", [])
    monkeypatch.setattr(bundle, "TILES", [])


def serve(*args, **env):
    command, root = [sys.executable, "-c", SERVE, *args], Path(mh.__file__).parents[1]
    subprocess.run(command, cwd=root, env=os.environ | env, check=True)


def test_a_bundle_serves_without_tvm_a_linker_or_a_cache(built, tmp_path):
    serve(built, PATH="", ROCM_PATH=str(tmp_path), MEMHAMMER_CACHE_DIR=str(tmp_path))


def test_a_command_that_needs_tvm_says_so(tmp_path):
    (tmp_path / "k.py").touch()
    code = "import sys; sys.modules['tvm'] = None; from memhammer.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "build", tmp_path / "k.py", "--arch", "gfx942"]
    done = subprocess.run(command, cwd=Path(mh.__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == (
        "memhammer: this needs apache-tvm, which is not installed: "
        "install it, or run `memhammer setup-compiler`\n"
    )


def test_the_cache_serves_the_next_process_without_tvm(built):
    serve()


def test_a_bundle_holds_what_any_batch_needs(built):
    held, needed = image.decode(built.read_bytes())[1], {}
    generator = torch.Generator().manual_seed(0)
    packed = torch.empty(5, 2, 16, 64, dtype=torch.float16).transpose(1, 2)
    with recording("gfx942", needed):
        for _ in range(200):
            count, queries, width = (
                int(2 ** (bits * torch.rand((), generator=generator))) for bits in (8, 7, 13)
            )
            q = torch.empty(count * queries, 8, 32, dtype=torch.float16)[:, :4]
            batch = (torch.empty(s, dtype=torch.int32) for s in (count + 1, count, (count, width)))
            kernels.paged_attention(q, *packed.chunk(2, -1), *batch, max_seqlen_q=queries)
    assert needed and needed.keys() <= held.keys()


def test_transformers_and_shards_find_their_kernels_too():
    model, held, needed = Model(4, 2, 64, 64, biased=True), {}, {}
    with recording("gfx942", held):
        serve_transformers(model)
        serve_sharded(model, 16, 3)
    cache = torch.empty(3, 2, 777, 64).half()
    with recording("gfx942", needed):
        for queries in (1, 5, 300):
            q = torch.empty(3, queries, 4, 64).half().transpose(1, 2)
            seen = torch.ones(3, 1, queries, 777)
            for mask, causal in itertools.product((None, seen.bool(), seen.half()), (True, False)):
                for bias in (None, seen, seen.half()):
                    attend_for_transformers(None, q, cache, cache, mask, 0, 0.1, causal, bias)
        pages = torch.empty(9, 16, 2, 64).half()
        batch = (torch.empty(shape).int() for shape in (5, 4, (4, 70)))
        out, lse = kernels.paged_attention(
            q[0, :, :40].transpose(0, 1), pages, pages, *batch, causal=False, return_lse=True
        )
        kernels.merge_attention([out] * 3, [lse] * 3)
    assert needed and needed.keys() <= held.keys()


def test_cross_attention_and_an_unscaled_fp8_cache_find_their_kernels():
    held, needed = {}, {}
    with recording("gfx942", held):
        serve_paged(Model(4, 2, 64, 64, cache_dtype="float8_e5m2", bidirectional=True), 16)
    q, pages = torch.empty(40, 4, 64).half(), torch.empty(9, 16, 2, 64, dtype=torch.float8_e5m2)
    batch = [torch.empty(shape).int() for shape in (5, 4, (4, 70))]
    with recording("gfx942", needed):
        for causal, scale in itertools.product((True, False), (None, 0.5)):
            kernels.paged_attention(
                q, pages, pages, *batch, causal=causal, k_scale=scale, v_scale=scale
            )
    assert needed and needed.keys() <= held.keys()


def test_a_damaged_bundle_is_refused(built, tmp_path):
    whole, path = built.read_bytes(), tmp_path / "copy"
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in (0, 20, 60, -9)]
    for data in (b"", whole[:10], whole[:-1], whole + b"\n", *flipped):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"the bundle '.*copy' is damaged"):
            mh.load_bundle(path)
    path.write_bytes(whole[:8] + b"\2" + whole[9:])
    with pytest.raises(ValueError, match="format version 2"):
        mh.load_bundle(path)
    assert not bundle.LOADED


def test_a_bundle_for_another_chip_or_a_newer_release_is_refused(built, rocm, monkeypatch):
    with mh.simulate("gfx1201"), pytest.raises(ValueError, match="gfx942, but the GPU is gfx1201"):
        mh.load_bundle(built)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="which is newer than"):
        patch.setattr("memhammer._version.VERSION", "0.0.9")
        mh.load_bundle(built)
    with pytest.raises(ValueError, match=r"which tile sizes .* run `memhammer precompile` again"):
        mh.load_bundle(FORMAT_1)
    assert not bundle.LOADED
    mh.load_bundle(str(built))  # one of this machine's two chips is a gfx942
    assert bundle.LOADED


def test_format_1_stays_readable_and_is_what_is_written():
    about, images = image.decode(FORMAT_1.read_bytes())
    assert about == {"memhammer": "0.1.0", "sources": "0" * 64}
    (stored,) = images.values()
    assert (stored.name, stored.arch, stored.block) == ("scale", "gfx942", (64, 1, 1))
    assert (stored.binary, stored.assembly, stored.dynamic_lds) == (b"binary", "assembly", 0)
    matrix = TensorType("float32", (3, 64), (72, 1), CPU)
    geometry = geometry_of(stored.signature, (matrix, None, matrix, 2))
    assert (geometry.grid, geometry.symbols) == ((2, 1, 1), (3, 72, 72))
    assert image.encode(about, images) == FORMAT_1.read_bytes()


def test_a_script_and_its_neighbours_add_their_kernels_in_parallel(tmp_path):
    script, output = tmp_path / "calls.py", tmp_path / "bundle"
    script.write_text("import neighbour_of_calls")
    script.with_name("neighbour_of_calls.py").write_text(
        "import torch; from memhammer import kernels\n"
        "kernels.merge_attention(torch.empty(2, 3, 8), torch.empty(2, 3))\n"
    )
    options = ["--script", str(script), "--arch", "gfx90a,gfx1100", "-o", str(output), "-j", "2"]
    assert main(["precompile", *options]) == 0
    assert sorted(x.arch for x in image.decode(output.read_bytes())[1].values()) == [
        "gfx1100",
        "gfx90a",
    ]


@pytest.mark.parametrize(
    ("config", "model"),
    [
        ({"n_embd": 768, "n_head": 12, "torch_dtype": "float32"}, Model(12, 12, 64, 64)),
        (CONFIG | {"sliding_window": 9, "use_sliding_window": False}, Model(4, 2, 32, 32)),
        (
            {"dtype": "bfloat16", "text_config": CONFIG | {"head_dim": 256, "sliding_window": 9}},
            Model(4, 2, 256, 256, "bfloat16", window=9),
        ),
        (
            CONFIG | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
            Model(4, 2, 192, 128),
        ),
        (
            {"d_model": 384, "decoder_attention_heads": 6, "is_encoder_decoder": True},
            Model(6, 6, 64, 64, bidirectional=True),
        ),
        (CONFIG | {"relative_attention_num_buckets": 32}, Model(4, 2, 32, 32, biased=True)),
    ],
)
def test_configurations_are_read(tmp_path, config, model):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert make_models(tmp_path, {}) == [model]
    assert make_models(tmp_path, {"heads": 8, "kv_heads": 2})[0].split(4).heads == 2


def test_what_a_file_leaves_out_is_its_models_default(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    text = {"hidden_size": 3840, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert make_models(tmp_path, {}) == [Model(16, 4, 256, 256, window=4096)]
    assert not capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert make_models(tmp_path, {}) == [Model(16, 16, 240, 240)]
    assert "its defaults are unknown" in capsys.readouterr().err


def test_each_shape_of_layer_is_read(tmp_path):
    wide = {"head_dim": 512, "num_key_value_heads": 1}
    config = CONFIG | {"per_layer_config": {"5": wide, "11": wide}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert make_models(tmp_path, {}) == [Model(4, 2, 32, 32), Model(4, 1, 512, 512)]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("[1", "", "is no model's config.json"),
        ('{"n_head": "4"}', "", "'n_head' is '4'"),
        ("{}", "", "give --heads"),
        (json.dumps(CONFIG), "--head-size 30", "multiple of 8"),
        (json.dumps(CONFIG), "--tensor-parallel 3", "cannot be split 3 ways"),
        (json.dumps(CONFIG), "--arch gfx803", "unknown architecture"),
        (json.dumps(CONFIG), "-o config.json", "is an input"),
        (json.dumps(CONFIG), "-o absent/bundle", "folder that exists"),
    ],
    ids=lambda value: value[:20],
)
def test_precompile_refuses(tmp_path, monkeypatch, capsys, text, options, message):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(text)
    assert main(["precompile", ".", "--arch", "gfx942", "-o", "bundle", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert os.listdir() == ["config.json"] and Path("config.json").read_text() == text
