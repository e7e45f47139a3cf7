import json

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats
from support.devices import to_device
from support.graphs import make_model, node
from thunkline.engine.cli.command import main
from thunkline.errors import InputError

X = floats(3, 4)


def lanes_of(trace):
    names = {
        e["tid"]: e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "thread_name"
    }
    lanes = {name: [] for name in names.values()}
    for event in trace["traceEvents"]:
        if event["ph"] == "X":
            lanes[names[event["tid"]]].append(event)
    return lanes


def test_a_record_says_what_ran_where_and_on_what():
    executable = tl.jit(lambda x: np.exp(x[x > 0]))
    profile = executable.profile(f32([1, -1, 2]))
    assert_same(profile.result, np.exp(f32([1, 2])))
    assert [(record.op, record.kind) for record in profile.records] == [
        ("less", "kernel"),
        ("NonZero", "kernel"),
        ("control (read)", "control"),
        ("Gather + exp", "kernel"),
    ]
    last, listed = profile.records[-1], executable.explain(X[0]).tasks[-1]
    assert (last.model, last.name, last.task) == ("<lambda>", listed.place, listed.number)
    assert (last.stream, last.blocks, last.inputs, last.outputs) == (
        "cpu",
        1,
        ("int64[2]", "float32[3]"),
        ("float32[2]",),
    )
    ends = [time for record in profile.records for time in (record.start, record.end)]
    assert ends == sorted(ends)
    assert "Gather" in str(profile)


def test_profiling_makes_exactly_one_call_and_then_stops():
    @tl.jit
    def bump(x):
        x += 1

    x = f32([0])
    profile = bump.profile(x)
    bump(x)
    assert (x, len(profile.records)) == (2, 1)


def test_each_trip_has_its_own_sizes_however_many_there_are():
    tick = tl.host_task(lambda s: None)

    def body(s):
        tl.cond(s.size == 2, tick, lambda s: None, s)
        return np.concatenate([s, s[:1]])

    profile = tl.jit(lambda x: tl.repeat(3000, body, x)).profile(f32([1]))
    totals = {total.op: total.runs for total in profile.by_op()}
    assert (totals["copy (Concat)"], totals["host task <lambda>"]) == (6000, 1)
    sizes = [record.inputs for record in profile.records if record.op == "copy (Concat)"][::2]
    assert sizes == [(f"float32[{n}]",) for n in range(1, 3001)]


def test_each_worker_that_takes_part_has_a_lane():
    @tl.kernel(outputs=lambda: tl.desc(1, np.int64), zeroed="arrived", tiling=lambda: 2)
    def meet(arrived, block):
        tl.atomic_add(arrived, 0, 1)
        for _ in range(2**31):
            if tl.atomic_add(arrived, 0, 0) == 2:
                break

    profile = tl.jit(lambda: meet(), threads=2).profile()
    lanes = lanes_of(profile.trace())
    assert list(lanes) == ["cpu", "cpu worker 1"]
    assert [lane[-1]["args"]["blocks"] for lane in lanes.values()] == [1, 1]
    assert profile.records[-1].blocks == 2


@pytest.mark.parametrize("place", [np.asarray, to_device])
def test_each_stream_has_a_lane(place):
    executable = tl.jit(lambda x, y: tl.device_copy(np.exp(x + y), "cpu").sum(), device="cuda")
    profile = executable.profile(place(X), X)
    result = profile.result if place is np.asarray else profile.result.copy_to_host()
    assert_same(result, np.exp(2 * X).sum())
    lanes = lanes_of(profile.trace())
    assert list(lanes) == ["cpu", "cuda:0 compute", "cuda:0 download", "cuda:0 upload"]
    [kernel] = (record for record in profile.records if record.op == "add + exp")
    [download] = (record for record in profile.records if record.op == "download")
    assert kernel.start < kernel.end <= download.start


def test_the_command_prints_a_table_and_saves_a_trace(tmp_path, capsys):
    model, trace = tmp_path / "m.onnx", tmp_path / "trace.json"
    model.write_bytes(make_model([node("Tanh", "x", "y")], {"x": X}, "y").SerializeToString())
    assert main(["profile", str(model), "-s", "3x4", "-o", str(trace)]) == 0
    assert "100.0%" in capsys.readouterr().out
    [event] = lanes_of(json.loads(trace.read_text()))["cpu"]
    assert (event["name"], event["args"]["inputs"]) == ("tanh", ["float32[3,4]"])
    with pytest.raises(InputError, match="cannot be written"):
        tl.load(model).profile(X).save(tmp_path)
