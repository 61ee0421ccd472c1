import numpy as np
import pytest
import torch

import memhammer as mh
from memhammer.problems import ConvProblem, GemmProblem, PermuteProblem, parse, read_problems

GEMM = "-t f16 -out_datatype f32 -transA true -transB false -g 1 -m 5 -n 3 -k 4"
GEMM_KEY = (
    "gemm -t f16 -a_g_size 1 -a_g_stride 0 -a_m_size 5 -a_m_stride 1 -a_k_size 4 -a_k_stride 5"
    " -b_g_size 1 -b_g_stride 0 -b_k_size 4 -b_k_stride 3 -b_n_size 3 -b_n_stride 1"
    " -c_g_size 1 -c_g_stride 0 -c_m_size 5 -c_m_stride 3 -c_n_size 3 -c_n_stride 1"
    " -out_datatype f32"
)
ATTENTION = (
    "-t f16 -transQ false -transK true -transV true -transO false -causal true -g 3 -num_heads_q 4"
    " -num_heads_kv 2 -seq_len_q 5 -seq_len_k 7 -head_dim_qk 16 -head_dim_v 8 -with-attn-bias true"
)
SIZES = "-n 2 -c 6 -H 9 -W 8 -k 4 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 3 -g 2"


def empty(*shape):
    return mh.as_view(torch.empty(shape, dtype=torch.float16))


BLOCKED = ConvProblem.of(
    empty(1, 2, 3, 3, 4).collapse([[0], [1, 4], [2], [3]]), empty(4, 8, 3, 3), padding=(1, 2)
)


def test_transpose_flags_become_strides():
    assert [problem.key for problem in parse(GEMM)] == [GEMM_KEY]
    (problem,) = parse("-t f16 -transA false -transB true -g 2 -m 5 -n 3 -k 4")
    assert problem == GemmProblem.of(empty(2, 5, 4), empty(2, 3, 4).permute(0, 2, 1))


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("i8", ("int8", "int8", "int32")),
        ("fp8", ("float8_e4m3fn", "float8_e4m3fn", "float32")),
        ("bf8_fp8", ("float8_e5m2", "float8_e4m3fn", "float32")),
        ("bf8_bf8", ("float8_e5m2", "float8_e5m2", "float32")),
        ("f8E4M3FNUZ", ("float8_e4m3fnuz", "float8_e4m3fnuz", "float32")),
    ],
)
def test_8_bit_types(name, dtypes):
    for line in (f"-t {name} -m 5 -n 3 -k 4", f"conv{name} {SIZES}"):
        assert {problem.dtypes for problem in parse(line)} == {dtypes}


def test_attention_lines_become_strides():
    (problem,) = parse(ATTENTION)
    dense = [empty(12, 5, 16), empty(6, 7, 16), empty(6, 8, 7).permute(0, 2, 1), empty(12, 5, 8)]
    assert list(problem.layouts) == [view.layout for view in dense]
    assert (problem.causal, problem.with_scale, problem.with_bias) == (True, False, True)


def test_nested_dimensions_are_bracketed():
    assert "-in_c_size [2,4] -in_c_stride [36,1]" in BLOCKED.key


@pytest.mark.parametrize(
    "problem",
    [
        BLOCKED,
        *parse(ATTENTION),
        *parse(GEMM.replace("f16", "fp8_bf8")),
        *parse(f"convint8 -f NHWC -I NHWC -O NHWC {SIZES}"),
        GemmProblem.of(empty(3, 1, 5, 4)[..., ::-1], empty(2, 4, 9)[..., ::3]),
        GemmProblem.of(empty(0, 4), empty(4, 2)),
        PermuteProblem.of(mh.as_view(np.zeros((2, 3, 4), "int8")), (2, 0, 1)),
    ],
)
def test_keys_round_trip(problem):
    assert parse(problem.key) == [problem]
    assert parse(problem.key.split(" ", 1)[1]) == [problem]
    assert parse(problem.key.replace(",", " , ").replace("[", "[ ")) == [problem]
    assert parse(problem.key.replace("[", "").replace("]", "")) == [problem]


def test_one_problem_has_one_key():
    key = GEMM_KEY.replace("-a_g_stride 0", "-a_g_stride 20")
    key = key.replace("-a_k_size 4 -a_k_stride 5", "-a_k_stride [10,7,5] -a_k_size [2,1,2]")
    assert [problem.key for problem in parse(key)] == [GEMM_KEY]


def test_omitted_types_and_flags_mean_all():
    assert len(set(parse("-g 2 -m 5 -n 3 -k 4"))) == 3 * 2 * 2
    assert len(set(parse(f"convbfp16 {SIZES}"))) == 2
    assert len(set(parse(f"-F 1 -f NCHW -I NCHW -O NCHW {SIZES}"))) == 3


def test_layout_strings_become_strides():
    def problem(*views):
        return [ConvProblem.of(*views, stride=(2, 1), padding=(1, 0), dilation=(1, 3), groups=2)]

    plain = problem(empty(2, 6, 9, 8), empty(4, 3, 3, 2), empty(2, 4, 5, 5))
    assert parse(f"convfp16 -F 1 -f GNC01 -I NGC01 -O NGC01 {SIZES} -m conv -t 1") == plain
    assert parse(f"convfp16 -f NCHW -I NCHW -O NCHW {SIZES}") == plain
    assert parse(f"-t f16 --fil_layout=gkcyx -in_layout nchw -out_layout ngkhw {SIZES}") == plain
    last = [empty(2, 9, 8, 6), empty(4, 3, 2, 3), empty(2, 5, 5, 4)]
    last = problem(*(view.permute(0, 3, 1, 2) for view in last))
    assert parse(f"convfp16 -f NHWC -I NHWC -O NHWC {SIZES}") == last
    assert parse(f"convfp16 -f GN01C -I N01GC -O N01GC {SIZES}") == last
    (apart,) = parse(f"convfp16 -f N01GC -I GNC01 -O NC01G {SIZES}")
    assert apart.input == empty(2, 2, 3, 9, 8).collapse([[1], [0, 2], [3], [4]]).layout
    assert apart.filter == empty(2, 3, 2, 2, 3).collapse([[3, 0], [4], [1], [2]]).layout
    assert apart.output == empty(2, 2, 5, 5, 2).collapse([[0], [4, 1], [2], [3]]).layout


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"conv -F 2 {SIZES}", "backward convolution"),
        (f"convfp64 -F 1 {SIZES}", "fp64 is not supported"),
        (f"convfp16 {SIZES} -gemmO 8", "conv-gemm"),
        (GEMM + " -transO false -gemmO 8", "gemm-gemm"),
        ("-scaledGemm " + GEMM, "scales for blocks"),
        (ATTENTION + " -split_kv 4", "4 unmerged parts"),
        (ATTENTION.replace("_kv 2", "_kv 3"), "must divide"),
        (GEMM.replace("f16", "f16_bf16"), "'b' is bfloat16"),
        (GEMM.replace("f32", "i32"), "int32 is not supported as a result of float16"),
        (f"conv -m trans {SIZES}", "transposed convolution"),
        (f"conv -I NCHWC {SIZES}", "-I NCHWC is no layout"),
        (f"conv {SIZES}".replace("-g 2", "-g 4"), "-g 4 must divide"),
        (f"conv {SIZES}".replace("-y 3", "-y 30"), "does not fit"),
        (GEMM.replace("f16", "f4E2M1FN"), "f4e2m1fn is not supported"),
        (GEMM.replace("-m 5", ""), "-m is missing"),
        (GEMM.replace("-m 5", "-m"), "-m has no value"),
        (GEMM.replace("-m 5", "-m -5"), "at least 0"),
        (GEMM.replace("-m 5", "-m 1,024"), "one whole number"),
        (GEMM.replace("-m 5", "-m 5.5"), "whole numbers"),
        (GEMM.replace("true", "maybe"), "true or false"),
        (GEMM.replace("transA", "transa"), "is it -transA"),
        (GEMM + " -m 6", "given twice"),
        (GEMM_KEY.replace("-a_m_size 5", "-a_m_size [5,1]"), "do not pair up"),
        (GEMM_KEY.replace("-b_k_size 4", "-b_k_size 5"), "'b' must have shape"),
        (GEMM_KEY.replace("-c_m_stride 3", "-c_m_stride 2"), "overlaps itself"),
        ("softmax -t f16", "no kind of problem"),
        ("permute -t real -in_i_size 3 -in_i_stride 1", "no element type"),
    ],
)
def test_bad_lines_name_the_cause(line, reason):
    with pytest.raises(ValueError, match=reason):
        parse(line)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_are_read_as_people_save_them(tmp_path, encoding, newline):
    typed = GEMM.replace(" ", "\t").replace("true", "True").replace("-k", "\N{EN DASH}k")
    lines = [
        "# größer",
        "",
        f"  {typed}  # the first",
        "-m 1",
        " \t",
        BLOCKED.key.replace(",", ", "),
    ]
    (path := tmp_path / "keys").write_bytes(newline.join(lines).encode(encoding))
    assert list(read_problems(path)) == [
        (f"{path}, line 3", parse(GEMM)[0], None),
        (f"{path}, line 4", None, "-n is missing"),
        (f"{path}, line 6", BLOCKED, None),
    ]
