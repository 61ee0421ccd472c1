import itertools
import os
import struct

import pytest
import torch

import memhammer as mh
from memhammer.runtime import replay
from memhammer.runtime.replay import Replayer
from memhammer.tuning import tuned
from tests.runtime.programs import scale
from tests.runtime.rocm import OnGpu, on_gpu


@pytest.fixture
def gpu_tensors(rocm, monkeypatch):
    monkeypatch.setattr(replay, "TENSOR_CLASSES", {OnGpu})


def new(rows=3):
    return on_gpu(torch.empty(rows, 64))


class Twice:
    """Scales in two steps, through a temporary."""

    def __init__(self):
        self.program, self.runs = scale(), 0

    def __call__(self, x, factor, out=None):
        self.runs += 1
        between, out = new(len(x)), new(len(x)) if out is None else out
        self.program(x, factor, between, len(x))
        self.program(between, 2.0, out, len(x))
        return out


def addresses(launch):
    return [struct.unpack("<Q", launch.args[i])[0] for i in (0, 2)]


@pytest.mark.parametrize("own_output", [False, True])
def test_a_repeated_call_launches_the_same_at_its_own_addresses(rocm, gpu_tensors, own_output):
    replayer, kept = Replayer(twice := Twice()), []
    for stream in range(1, 5):
        x, options = new(), {"out": new()} if own_output else {}
        rocm.streams[0] = stream
        out = replayer(None, (x, 1.5), options)
        kept += x, out
        first, second = rocm.launches[-2:]
        assert out.shape == (3, 64) and out is options.get("out", out)
        assert addresses(first) + addresses(second)[1:] == [
            x.data_ptr(),
            addresses(second)[0],
            out.data_ptr(),
        ]
        assert (first.args[1], first.stream) == (struct.pack("<f", 1.5), stream)
        assert (first.grid, first.args[3:]) == (rocm.launches[0].grid, rocm.launches[0].args[3:])
    assert twice.runs == 2 and len({tensor.data_ptr() for tensor in kept}) == len(kept)


def test_addresses_that_recur_keep_their_own_launches_on_each_stream(rocm, gpu_tensors):
    program, layers = scale(), [(new(), new()) for _ in range(3)]
    replayer = Replayer(lambda x, out: program(x, 1.5, out, 3))
    for stream, (x, out) in itertools.product((1, 1, 1, 1, 2, 2, 2, 1), layers):
        rocm.streams[0] = stream
        replayer(None, (x, out), {})
        assert addresses(rocm.launches[-1]) == [x.data_ptr(), out.data_ptr()]
        assert (rocm.launches[-1].stream, rocm.launches[-1].grid) == (stream, rocm.launches[0].grid)
    assert len(rocm.launches) == 24
    rocm.status = 701
    with pytest.raises(RuntimeError, match="launch of 'scale': too many resources"):
        replayer(None, layers[0], {})
    with pytest.raises(ValueError, match="overlap"):
        replayer(None, (x, on_gpu(x[:])), {})


def test_any_other_call_runs_the_function(rocm, gpu_tensors):
    replayer, x, out = Replayer(twice := Twice()), new(), new()
    for _ in range(3):
        replayer(None, (x, 1.5, out), {})
    strided, shifted = torch.empty(3, 128)[:, :64], torch.empty(193)[1:].view(3, 64)
    others = [(x, 2.5, out), (new(2), 1.5, new(2)), (x, 1.5, x), (on_gpu(strided), 1.5, out)]
    for count, args in enumerate([*others, (on_gpu(shifted), 1.5, out)], start=3):
        replayer(None, args, {})
        assert twice.runs == count
    replayer("another setting", (x, 1.5, out), {})
    assert twice.runs == 8
    with pytest.raises(ValueError, match="negated"):
        replayer(None, (on_gpu(torch._neg_view(x)), 1.5, out), {})


@pytest.mark.parametrize(
    "function",
    [
        lambda program, x, out, _: program(on_gpu(x.clone()), 1.0, out, 3),
        lambda program, x, out, _: program(on_gpu(x[1:]), 1.0, on_gpu(out[1:]), 2),
        lambda program, x, out, _: program(x, 1.0, out, 3) or on_gpu(out + 1),
        lambda program, x, out, _: program(x, 1.0, out, 3) or (out, out),
        lambda program, x, out, _: program(x, 1.0, out, 0),
        lambda program, x, out, _: None,
    ],
    ids=["a copy", "a part", "more work", "several results", "an empty grid", "no launch"],
)
def test_a_function_that_does_more_is_always_run(gpu_tensors, function):
    program, runs = scale(), []
    replayer = Replayer(lambda *args: runs.append(1) or function(program, *args))
    for _ in range(4):
        replayer(None, (new(), new(), 0), {})
    assert len(runs) == 4


def test_an_argument_that_may_change_its_mind_is_always_asked(rocm, gpu_tensors):
    program, factors = scale(), iter(range(4)).__next__
    replayer = Replayer(lambda x, out, factor: program(x, factor(), out, 3))
    for _ in range(4):
        replayer(None, (new(), new(), factors), {})
    assert [x.args[1] for x in rocm.launches] == [struct.pack("<f", n) for n in range(4)]


def test_tensors_that_were_one_when_watched_are_not_confused_later(rocm, gpu_tensors):
    program, runs, (x, y, out) = scale(), [], (new(), new(), new())
    replayer = Replayer(lambda a, b, c, out: runs.append(1) or program(a, 1.0, out, 3))
    alias = on_gpu(x[:])
    for args in [(x, x, y)] * 3 + [(x, alias, y)] * 3 + [(x, y, y), (x, y, alias)]:
        replayer(None, (*args, out), {})
        assert addresses(rocm.launches[-1])[0] == x.data_ptr()
    assert len(runs) == 2 + 2 + 1 + 1


def test_a_rough_hint_changes_only_at_powers_of_two(gpu_tensors, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    program, seen = scale(), []
    entry = mh.operator(rough="hint")(
        lambda x, hint, out: seen.append(hint) or program(x, 1.0, out, 3)
    )
    for hint in range(100, 200):
        entry(new(), hint, new())
        entry(new(), hint=hint, out=new())
    assert seen == [128] * 4 + [256] * 4


def test_an_entry_point_is_run_again_when_a_setting_changes(gpu_tensors, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.delenv("MEMHAMMER_DECODE", raising=False)
    twice = Twice()
    entry = mh.operator(environment=["MEMHAMMER_DECODE"])(lambda x, factor: twice(x, factor))
    for change in (lambda: None, tuned.reload, lambda: monkeypatch.setenv("MEMHAMMER_DECODE", "0")):
        change()
        twice.runs = 0
        for _ in range(4):
            entry(new(), factor=1.5)
        assert twice.runs == 2
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    entry(new(), factor=1.5)
    assert twice.runs == 3


def test_every_call_raises_the_version_of_what_it_writes(gpu_tensors):
    replayer, x, out = Replayer(twice := Twice()), new(), new()
    for _ in range(5):
        before = x._version, out._version
        replayer(None, (x, 1.5, out), {})
        assert x._version == before[0] and out._version > before[1]
    assert twice.runs == 2


def test_a_call_in_a_graph_is_never_replayed(gpu_tensors):
    program = scale()
    replayer = Replayer(lambda x, out: program(x, 1.5, out, 3))
    for _ in range(4):
        replayer(None, (new().requires_grad_(), out := new()), {})
        with pytest.raises(NotImplementedError, match="'scale' has no backward"):
            out.sum().backward()


def test_a_replay_keeps_the_sign_of_zero(rocm, gpu_tensors):
    replayer, factors = Replayer(Twice()), [0.0] * 3 + [-0.0] * 3 + [0.0]
    for factor in factors:
        replayer(None, (new(), factor), {})
    assert [x.args[1] for x in rocm.launches[::2]] == [struct.pack("<f", x) for x in factors]


def test_work_in_pytorch_and_tensors_from_elsewhere_are_never_left_out(gpu_tensors):
    program, kept, runs = scale(), new(), []
    for function in (
        lambda x: program(x, 1.0, on_gpu(torch.zeros(3, 64)), 3),
        lambda x: program(x.mul_(2), 1.0, new(), 3),
        lambda x: program(x, x[0, 0].item() and 1.0, new(), 3),
        lambda x: program(x, 1.0, kept, 3),
    ):
        replayer = Replayer(lambda x, function=function: runs.append(1) or function(x))
        for _ in range(4):
            replayer(None, (new(),), {})
    assert len(runs) == 16


def test_without_pytorchs_guards_or_the_environments_insides_it_replays(gpu_tensors, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(replay, "_Guard", None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    twice = Twice()
    entry = mh.operator(environment=["SETTING"])(lambda x: twice(x, 1.5))
    for _ in range(4):
        entry(new())
    entry(on_gpu(torch.empty(3, 128)[:, :64]))
    os.environ["SETTING"] = "1"
    entry(new())
    assert twice.runs == 4
