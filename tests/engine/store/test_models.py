"""A model whose files are rewritten at each point in turn of loading it."""

import itertools
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import run_python
from support.interrupts import interrupted
from support.stateful_models import product
from thunkline.errors import ModelError


def files_of(folder, scale, is_external):
    """The files of a model whose two weights are both `scale` times the identity."""
    (folder := folder / str(scale)).mkdir()
    model = product(*[np.eye(20, dtype="f4") * scale] * 2)
    model.doc_string = str(scale)
    onnx.save(model, folder / "model.onnx", save_as_external_data=is_external, location="data")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def scales_in(executable):
    frontend = executable._frontend
    weights = frontend._model.source.graph.constants.values()
    return {float(frontend.header.metadata["description"]), *(w[0, 0].item() for w in weights)}


@pytest.mark.parametrize("is_external", [False, True], ids=["whole", "external"])
@pytest.mark.parametrize("is_cached", [False, True], ids=["cold", "warm"])
def test_a_load_gives_one_version_or_an_error(tmp_path, monkeypatch, is_external, is_cached):
    old, new = (files_of(tmp_path, scale, is_external) for scale in (2, 3))
    path, outcomes = tmp_path / "model.onnx", set()

    def write(files):
        for name, contents in files.items():
            (tmp_path / name).write_bytes(contents)
            os.utime(tmp_path / name, (0, 0))  # As if the clock had not moved.

    def load():
        try:
            loaded.append(tl.load(path))
        except ModelError as error:
            assert "changed while it was being read" in str(error)

    for point in itertools.count(0, 17):
        monkeypatch.setenv("THUNKLINE_CACHE_DIR", str(tmp_path / f"cache{point}"))
        write(old)
        if is_cached or not point:
            tl.load(path)
        loaded = []
        if not interrupted(load, point, lambda: write(new)):
            break
        outcomes |= {tuple(scales_in(executable)) for executable in loaded}
        for files, scale in (old, 2), (new, 3):  # The cache has not confused them.
            write(files)
            assert scales_in(tl.load(path)) == {scale}
    assert outcomes == {(2,), (3,)}


def test_a_file_that_is_cut_short_during_a_load_kills_nothing(tmp_path):
    script = f"""
        import itertools, os, pathlib, numpy as np, onnx, thunkline as tl
        from support.interrupts import interrupted
        from support.stateful_models import product

        os.chdir({str(tmp_path)!r})
        outcomes = set()

        def load():
            try:
                outcomes.add(type(tl.load("model.onnx")).__name__)
            except tl.ThunklineError as error:
                outcomes.add(type(error).__name__)

        tl.load(product(np.eye(2, dtype="f4")))._frontend._model  # It imports the parser.
        for name in "model.onnx", "data":
            for point in itertools.count(0, 17):
                model, external = product(np.full((64, 64), point, "f4")), name == "data"
                pathlib.Path("data").unlink(missing_ok=True)
                onnx.save(model, "model.onnx", save_as_external_data=external, location="data")
                if not interrupted(load, point, lambda: os.truncate(name, 0)):
                    break
        print(*sorted(outcomes))
    """
    assert run_python(script, cwd=Path(__file__).parents[2]) == "ModelError ModelExecutable"


@pytest.mark.posix
def test_a_model_can_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, product(np.eye(2, dtype="f4") * 3).SerializeToString())
    os.close(writer)
    assert tl.load(f"/dev/fd/{reader}")(np.ones((1, 2), "f4")).tolist() == [[3, 3]]
    os.close(reader)


@pytest.mark.posix  # Windows would write every zero of the file.
@pytest.mark.parametrize(
    ("head", "cause"), [(b"GGUF", "begin with b'GGUF"), (b"\x08", "at most 2 GiB")]
)
def test_a_file_too_large_for_a_model_is_not_read(tmp_path, head, cause):
    (path := tmp_path / "model.onnx").write_bytes(head)
    os.truncate(path, 1 << 40)
    with pytest.raises(ModelError, match=cause):
        tl.load(path)
