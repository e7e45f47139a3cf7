import subprocess
import sys

import numpy as np
import pytest

from support import assert_same, floats
from support.graphs import make_model, node
from thunkline.engine.cli.command import main
from thunkline.engine.cli.timing import Peer

X = floats(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    inputs = {"x": (np.float32, ["n", 3]), "k": (np.float32, [])}
    model = make_model([node("Mul", "x k", "t"), node("Relu", "t", "file")], inputs, "file")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "text.npy").write_text("not an array")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "wide.npy", X.astype(float))
    np.savez(tmp_path / "both.npz", x=X, k=np.float32(2))
    np.savez(tmp_path / "other.npz", z=X)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("inputs", ["-i both.npz", "-i x=x.npy -i k=2"])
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
        ("m.onnx -i x=wide.npy", "expected float32[n,3], got float64[2,3]"),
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
    assert done.stderr == b"thunkline: absent: cannot be read: No such file or directory\n"
