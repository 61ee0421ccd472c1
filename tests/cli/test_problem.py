import pytest

from memhammer import kernels
from memhammer.cli import main
from memhammer.problems import parse

GEMM = "-t f16 -transA true -transB false -m 20 -n 9 -k 24"
CONV = "convfp16 -F 1 -f GNC01 -I GN01C -O NGC01 -n 1 -c 8 -H 5 -W 5 -k 4 -y 3 -x 3 -p 1 -q 1 -g 2"
PERMUTE = "permute -t bf16 -in_i_size [5,7] -in_i_stride [1,-6]"


@pytest.mark.parametrize("words", [[GEMM], GEMM.split(), ["gemm", *GEMM.split()], ["--", GEMM]])
def test_a_key_is_printed_in_its_canonical_form(words, capsys):
    assert main(["problem", *words]) == 0
    assert capsys.readouterr().out == f"{parse(GEMM)[0].key}\n"


def test_bad_lines_are_reported_and_the_rest_run(tmp_path, capsys):
    path = tmp_path / "keys.txt"
    path.write_text("\n".join([GEMM, CONV.replace("-F 1", "-F 2"), CONV, PERMUTE]))
    assert main(["problem", str(path), "--run", "--arch", "gfx1151"]) == 1
    out, err = capsys.readouterr()
    assert out.count("# ok on the simulated gfx1151") == 3
    assert [parse(line) for line in out.splitlines()] == list(map(parse, [GEMM, CONV, PERMUTE]))
    assert f"{path}, line 2: backward convolution" in err


@pytest.mark.parametrize(
    "line",
    [
        GEMM.replace("f16", "i8"),
        GEMM.replace("f16", "fp8_bf8"),
        CONV.replace("convfp16", "convint8"),
        "-t f16 -transQ true -transK false -transV false -transO true -causal true -num_heads_q 2"
        " -seq_len_q 20 -seq_len_k 20 -head_dim_qk 16 -head_dim_v 16 -return_lse true"
        " -with-attn-scale true -with-attn-bias true",
    ],
    ids=["i8", "fp8", "convint8", "attention"],
)
def test_other_types_and_attention_run(line, capsys):
    assert main(["problem", line, "--run", "--arch", "gfx1201"]) == 0
    assert "# ok on" in capsys.readouterr().out


def test_a_wrong_result_fails(monkeypatch, capsys):
    gemm = kernels.gemm
    monkeypatch.setattr(kernels, "gemm", lambda a, b, out: gemm(a[..., 1:], b[:, 1:], out=out))
    assert main(["problem", GEMM, "--run", "--arch", "gfx1151"]) == 1
    assert "results differ from PyTorch's" in capsys.readouterr().err


def test_build_saves_a_code_object(tmp_path):
    assert main(["problem", GEMM, "--build", "--arch", "gfx1151", "--output", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("gemm-*-gfx1151.hsaco")
    assert path.read_bytes().startswith(b"\x7fELF")


def test_a_missing_file_stops_no_other(capsys):
    assert main(["problem", "absent.txt", GEMM]) == 1
    out, err = capsys.readouterr()
    assert out.startswith("gemm") and "absent.txt: No such file" in err
