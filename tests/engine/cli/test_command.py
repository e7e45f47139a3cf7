import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support import assert_same, floats, values
from support.graphs import make_model, node
from thunkline.engine.cli import comparing
from thunkline.engine.cli.command import main
from thunkline.engine.cli.comparing import Peer
from thunkline.errors import UnsupportedError

X = floats(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    inputs = {"x": (np.float32, ["n", 3]), "k": (np.float32, [])}
    model = make_model([node("Mul", "x k", "t"), node("Relu", "t", "file")], inputs, "file")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "text.npy").write_text("not an array")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "wide.npy", X.astype(float))
    np.save(tmp_path / "huge.npy", np.full((1, 3), 1e300))
    np.savez(tmp_path / "both.npz", x=X, k=np.float32(2))
    np.savez(tmp_path / "other.npz", z=X)
    monkeypatch.chdir(tmp_path)
    np.savez("unnamed.npz", X, np.float32(2)), np.savez("one.npz", X), np.save("batch=2.npy", X)
    Path("k.json").write_text("2\n"), Path("broken.json").write_text("[1,\n2,]")
    Path("both.json").write_text(both := json.dumps({"x": X.tolist(), "k": 2}))
    Path("windows.JSON").write_text(both + "\r\n", encoding="utf-16")
    Path("named").mkdir(), Path("broken.pb").write_bytes(b"\xff")
    onnx.save_tensor(numpy_helper.from_array(X), "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(np.array(2, np.float32)), "input_1.pb")
    onnx.save_tensor(numpy_helper.from_array(X, "x"), "named/input_1.pb")


def save_identity(**inputs):
    """As "same.onnx", which gives its first input as "y"."""
    nodes = [node("Identity", next(iter(inputs)), "y")]
    onnx.save(make_model(nodes, inputs, "y"), "same.onnx")


@pytest.mark.parametrize("name", ["x", "batch"])
@pytest.mark.parametrize("source", ["input_0.pb", "x.json", "one.npz", "batch=2.npy"])
def test_the_only_input_needs_no_name(name, source):
    save_identity(**{name: X}), Path("x.json").write_text(json.dumps(X.tolist()))
    assert main(["run", "same.onnx", "-i", source, "-o", "out.npz"]) == 0
    assert_same(np.load("out.npz")["y"], X)


def test_a_word_that_may_mean_two_files_is_refused(capsys):
    save_identity(batch=X), np.save("2.npy", -X)
    assert main(["run", "same.onnx", "-i", "batch=2.npy"]) == 1
    assert "write ./batch=2.npy or batch=./2.npy" in capsys.readouterr().err


def test_a_sequence_in_protobuf_and_an_output_named_like_its_part():
    source = """<ir_version: 9, opset_import: ["": 20]>
    graph (seq(float[?,3]) s) => (seq(float[?,3]) y, int64 n)
    { y = Identity(s) n = SequenceLength(s) }"""
    model = onnx.parser.parse_model(source)
    model.graph.output[1].name = model.graph.node[1].output[0] = "y.0"
    onnx.save(model, "s.onnx")
    Path("input_0.pb").write_bytes(numpy_helper.from_list([X, -X]).SerializeToString())
    assert main(["run", "s.onnx", "-i", "input_0.pb", "-o", "out.npz"]) == 0
    assert_same(dict(np.load("out.npz")), {"y.0_": X, "y.1": -X, "y.0": np.array(2)})


def test_a_saved_output_of_bfloat16_can_be_an_input():
    save_identity(x=(x := X.astype(ml_dtypes.bfloat16)))
    assert main(["run", "same.onnx", "-i", "x.npy", "-o", "out.npz"]) == 0
    assert main(["run", "same.onnx", "-i", "x=out.npz", "-o", "again.npz"]) == 0
    assert_same(np.load("again.npz")["y"].view(x.dtype), x)


@pytest.mark.parametrize(
    ("dtype", "numbers", "status"),
    [("f4", [1, 1e-60, -np.inf], 0), ("f4", [1e-60], 1), (ml_dtypes.float4_e2m1fn, [99.0], 1)],
)
def test_a_cast_may_lose_only_last_digits(dtype, numbers, status, capsys):
    save_identity(x=np.zeros(1, dtype)), np.save("numbers.npy", numbers)
    for source in "numbers.npy", json.dumps(numbers):
        assert main(["run", "same.onnx", "-i", source]) == status
        assert ("cannot hold" in capsys.readouterr().err) == bool(status)


def test_an_input_that_is_left_out_gets_a_note(capsys):
    assert main(["run", "m.onnx", "-i", "x=x.npy"]) == 0
    assert "inputs ['k'] are not given, and so are random" in capsys.readouterr().err


@pytest.mark.parametrize(
    "inputs",
    [
        "-i both.npz",
        "-i x=x.npy -i k=2",
        "-i x=both.npz -i k=both.npz",
        "-i unnamed.npz",
        "-i x=one.npz -i k=k.json",
        "-i both.json",
        "-i windows.JSON",
        '-i {"k":2} -i x=batch=2.npy',
        "-i input_1.pb -i input_0.pb",
        "-i named/input_1.pb -i k=input_1.pb",
    ],
)
def test_run_reads_and_saves_arrays(inputs, capsys):
    assert main(f"run m.onnx {inputs} -o out.npz".split()) == 0
    assert "file: float32[2,3]" in capsys.readouterr().out
    assert_same(np.load("out.npz")["file"], np.maximum(X * 2, 0))


@pytest.mark.parametrize(("shapes", "rows"), [("", 1), ("-s 5x3", 5), ("--shape x=7,3", 7)])
def test_run_makes_random_inputs(shapes, rows, capsys):
    assert main(f"run m.onnx {shapes}".split()) == 0
    assert f"file: float32[{rows},3]" in capsys.readouterr().out


def test_explain_and_bench_report(capsys):
    assert main(["explain", "m.onnx"]) == 0
    assert "multiply + maximum" in capsys.readouterr().out
    assert main(["explain", "m.onnx", "--passes"]) == 0
    assert re.search(r"\d\.\d\d +1 +1  fuse_loops\n", capsys.readouterr().out)
    assert main(["explain", "m.onnx", "--no-optimize"]) == 0
    assert "tasks: 2" in capsys.readouterr().out
    assert main(["explain", "m.onnx", "--device", "cuda", "--execute-graph"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("inlined", "CopyFlowLaunch(", "LaunchCopyFlowH2D("))
    assert main(["bench", "m.onnx", "--seconds", "0", "--threads", "1"]) == 0
    assert "over 1 calls" in capsys.readouterr().out


def test_bench_compares_with_onnx_runtime(capsys):
    assert main(["bench", "m.onnx", "--seconds", "0", "--compare", "-i", "both.npz"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("ONNX Runtime 1.", "time ratio", "file: agrees"))


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * 1.01, lambda y: y * np.nan, lambda y: y.T, lambda y: y.astype(float)],
    ids=["values", "nan", "shape", "dtype"],
)
def test_bench_fails_on_outputs_that_differ(spoil, capsys, monkeypatch):
    monkeypatch.setattr(Peer, "run", lambda *_: [spoil(np.maximum(X * 2, 0))])
    assert main(["bench", "m.onnx", "--seconds", "0", "--compare", "-i", "both.npz"]) == 1
    assert "file: DIFFERS" in capsys.readouterr().out


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.05, 0), (1.2, 1)])
def test_bench_says_what_to_expect_of_a_quantised_model(factor, status, capsys, monkeypatch):
    nodes = [node("QuantizeLinear", "x step", "q"), node("DequantizeLinear", "q step", "y")]
    onnx.save(make_model(nodes, {"x": X}, "y", {"step": np.float32(0.1)}), "q.onnx")
    run = Peer.run
    monkeypatch.setattr(Peer, "run", lambda *given: [run(*given)[0] * np.float32(factor)])
    assert main(["bench", "q.onnx", "--seconds", "0", "--compare", "-i", "x.npy"]) == status
    assert "This model is quantised" in capsys.readouterr().out


def test_bench_accepts_what_only_the_peers_optimiser_changes(capsys):
    """It rounds the activations of this product to bytes."""
    weights = np.random.default_rng(0).integers(-8, 8, (64, 16)).astype(ml_dtypes.int4)
    nodes = [
        node("DequantizeLinear", "levels steps", "w", axis=0, block_size=32),
        node("MatMul", "x w", "y"),
    ]
    constants = {"levels": weights, "steps": floats(2, 16)}
    onnx.save(make_model(nodes, {"x": floats(3, 64)}, "y", constants, opset=21), "q.onnx")
    assert main(["bench", "q.onnx", "--seconds", "0", "--compare", "-s", "3x64"]) == 0
    assert "y: agrees, if ONNX Runtime does not optimise" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("unoptimized", "has_remark"), [(3, True), (2, False), (UnsupportedError("failed"), False)]
)
def test_bench_says_if_the_peer_differs_from_itself(unoptimized, has_remark, capsys, monkeypatch):
    def peer(path, threads, device, optimize=True):
        if not optimize and isinstance(unoptimized, Exception):
            raise unoptimized
        result = np.maximum(X * 2, 0) * (2 if optimize else unoptimized)
        return SimpleNamespace(name="The peer", run=lambda feeds: [result])

    monkeypatch.setattr(comparing, "Peer", peer)
    assert main(["bench", "m.onnx", "--seconds", "0", "--compare", "-i", "both.npz"]) == 1
    printed = capsys.readouterr().out
    assert "file: DIFFERS" in printed
    assert ("differs from itself" in printed) == has_remark


def test_an_array_of_another_dtype_is_cast_with_a_note(capsys):
    assert main(["run", "m.onnx", "-i", "x=wide.npy", "-i", "k=2", "-o", "out.npz"]) == 0
    assert 'input "x" is cast from float64 to float32' in capsys.readouterr().err
    assert_same(np.load("out.npz")["file"], np.maximum(X * 2, 0))
    onnx.save(make_model([node("Neg", "x", "y")], {"x": np.arange(3)}, "y"), "whole.onnx")
    for numbers, status in (np.int32([1, -2]), 0), ([1.0, 2.5], 1):
        np.save("numbers.npy", numbers)
        assert main(["run", "whole.onnx", "-i", "numbers.npy", "-o", "out.npz"]) == status
    assert_same(np.load("out.npz")["y"], np.array([-1, 2]))
    assert "int64 cannot hold 2.5" in capsys.readouterr().err


def test_bench_says_when_there_is_no_onnx_runtime(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["bench", "m.onnx", "--compare"]) == 1
    assert "needs the onnxruntime package" in capsys.readouterr().err


def test_a_model_is_fetched_from_the_hub(capsys):
    assert main(["run", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx", "-s", "2x5"]) == 0
    assert "last_hidden_state: float32[2,5,384]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.onnx", "absent.onnx: cannot be read"),
        ("text.npy", "expected an ONNX model"),
        ("hf://owner/repo", "expected hf://owner/repo/file"),
        ("m.onnx -i x.npy", "expected NAME=x.npy"),
        ("m.onnx -i y=x.npy", "got 'y'"),
        ("m.onnx -i other.npz", "got ['z']"),
        ("m.onnx -i x=absent.npy", "absent.npy: cannot be read"),
        ("m.onnx -i x=text.npy", "expected an .npy or .npz file"),
        ("m.onnx -i x=huge.npy", "float32 cannot hold 1e+300"),
        ("m.onnx -i k=1e300", "float32 cannot hold 1e+300"),
        ("m.onnx -i one.npz", "expected NAME=one.npz"),
        ("m.onnx -i x=unnamed.npz", "expected one array, or 'x'"),
        ("m.onnx -i x=broken.json", "expected JSON, but: "),
        ("m.onnx -i x=broken.pb", "expected a value in ONNX's format"),
        ("m.onnx -i x=m.pb", "m.pb: cannot be read"),
        ("m.onnx -o ./m.onnx", "would overwrite the model"),
        ("m.onnx -s 5x4", "fits no random input"),
        ("m.onnx -s x=5x4", "got float32[5,4]"),
        ("m.onnx -s big", "expected sizes such as"),
        ("m.onnx --threads 0", "threads="),
        ("m.onnx -o absent/out.npz", "cannot be written"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(words, message, capsys):
    assert main(["run", *words.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("thunkline: ")
    assert message in line


def test_the_command_exits_without_a_traceback():
    done = subprocess.run([sys.executable, "-m", "thunkline", "run", "absent"], capture_output=True)
    assert done.returncode == 1
    with pytest.raises(FileNotFoundError) as absent:  # Each system has its own words.
        os.stat("absent")
    [line] = done.stderr.decode().splitlines()
    assert line == f"thunkline: absent: cannot be read: {absent.value.strerror}"


def test_run_prints_and_saves_strings_and_maps(capsys):
    onnx.save(values.CLASSIFIER, "c.onnx")
    np.save("colours.npy", [["red"], ["blue"]])
    assert main(["run", "c.onnx", "-i", "colours.npy", "-o", "out.npz"]) == 0
    assert "label: string[2]\n['warm' 'cold']" in capsys.readouterr().out
    saved = np.load("out.npz")
    assert saved["label"].tolist() == ["warm", "cold"]
    assert saved["chances.keys"].tolist() == ["cold", "warm"]
    assert saved["chances.values"].argmax(axis=1).tolist() == [1, 0]
    assert main(["run", "c.onnx"]) == 1
    assert "is tensor(string), which is never random; give --input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "inputs", "printed"),
    [
        ("classifier", '[["red"]]', "label: agrees"),
        ("maps", 'words={"a":1} slots={"2":3}', "by_name.values: agrees"),
        ("editing", "s=[[1],[2,3]] x=[1,2] sizes=[2] at=1", "negated.2: agrees"),
        ("optionals", "start=null x=[-1]", "had: agrees"),
    ],
)
def test_other_values_are_given_as_json(name, inputs, printed, capsys):
    onnx.save(values.EXAMPLES[name][0], "v.onnx")
    given = [f"--input={text}" for text in inputs.split()]
    assert main(["bench", "v.onnx", "--seconds", "0", "--compare", *given]) == 0
    assert printed in capsys.readouterr().out
    assert main(["compile", "v.onnx"]) == 0
