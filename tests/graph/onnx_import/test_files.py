"""Files that are not the model that they were taken for, and models in Hugging Face's cache."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest

import thunkline as tl
from support import assert_same, floats
from support.graphs import make_model, node
from thunkline.engine.cli.command import main
from thunkline.errors import ModelError

X = floats(40, 30)
MODEL = make_model([node("Add", "x w", "y")], {"x": X}, "y", {"w": X})
BYTES = MODEL.SerializeToString()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4800\n"


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr("m.onnx", BYTES)
    else:
        with tarfile.open(fileobj=file, mode="w") as tarred:
            tarred.addfile(tarfile.TarInfo("m.onnx"))
    return file.getvalue()


#: By mistake: the file, what the error shows of it, and the remedy.
MISTAKES = {
    "empty": (b"", "it is empty", ""),
    "pointer": (POINTER, "b'version https://git-lfs.github.com/spec/v1'", "git lfs pull"),
    "gzip": (gzip.compress(BYTES), r"b'\x1f\x8b", "unpack"),
    "bzip2": (bz2.compress(BYTES), "BZh9", "unpack"),
    "xz": (lzma.compress(BYTES), "7zXZ", "unpack"),
    "zip": (archive("zip"), r"PK\x03\x04", "unpack"),
    "tar": (archive("tar"), r"b'm.onnx\x00", "unpack"),
    "page": (b"\n<!DOCTYPE html><html>", "<!DOCTYPE html>", "download it again"),
    "short": (BYTES[:3000], "Its 3,000 bytes", "download it again"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_shows_what_the_file_is(tmp_path, mistake):
    contents, shown, remedy = MISTAKES[mistake]
    (path := tmp_path / "m.onnx").write_bytes(contents)
    for source in path, contents:
        with pytest.raises(ModelError, match=f"(?s){re.escape(shown)}.*{remedy}"):
            tl.load(source)


def test_a_folder_is_no_model(tmp_path):
    with pytest.raises(ModelError, match=r"is a folder|Is a directory|regular file"):
        tl.load(tmp_path)


@pytest.mark.parametrize("has_function", [False, True])
def test_a_file_of_any_shorter_length_is_cut_short(has_function):
    own = node("Own", "a", "y", domain="own") if has_function else node("Neg", "a", "y")
    model = make_model([node("Add", "x w", "a"), own], {"x": X[0]}, "y", {"w": X[0]})
    model.producer_name, model.doc_string = "an exporter", "words " * 30
    if has_function:
        model.opset_import.insert(0, onnx.helper.make_opsetid("own", 1))
        body, opsets = [node("Neg", "in", "out")], model.opset_import[1:]
        model.functions.append(
            onnx.helper.make_function("own", "Own", ["in"], ["out"], body, opsets)
        )
    whole = model.SerializeToString()
    assert_same(tl.load(whole)(X[0]), -2 * X[0])
    for length in range(1, len(whole)):
        with pytest.raises(tl.ThunklineError, match="cut short"):
            tl.load(whole[:length])


@pytest.mark.parametrize("suffix", ["json", "txtpb", "onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_onnxs_text_formats(tmp_path, suffix):
    onnx.save(MODEL, path := tmp_path / f"m.{suffix}")
    with pytest.raises(ModelError, match=r"(?s)begin with b.*ir_version.*onnx\.save"):
        tl.load(path)


def test_onnx_runtimes_own_format(tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "m.ort"), 3
    onnxruntime.InferenceSession(BYTES, settings)
    with pytest.raises(ModelError, match=r"(?s)ORTM.*\.ort"):
        tl.load(tmp_path / "m.ort")


def with_external_data(location, length=None):
    model = onnx.load_from_string(BYTES)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location, 0, length)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("data", "length", "cause"),
    [
        (POINTER, None, "Git LFS pointer"),
        (X.tobytes()[:-1], None, "cut short"),
        (X.tobytes(), 100, "its length is 100 bytes, and not 4,800"),
    ],
    ids=["pointer", "short", "length"],
)
def test_external_data_that_is_not_whole(data, length, cause):
    with pytest.raises(ModelError, match=cause):
        tl.load(with_external_data("w.bin", length), external_data={"w.bin": data})


@pytest.mark.parametrize("location", ["w.bin", "absent/w.bin", "dangling.bin"])
@pytest.mark.posix
def test_external_data_that_is_missing(tmp_path, location):
    (tmp_path / "dangling.bin").symlink_to("nowhere")
    (path := tmp_path / "m.onnx").write_bytes(with_external_data(location))
    with pytest.raises(ModelError, match=f"is missing: there is no {tmp_path / location}"):
        tl.load(path)


class Hub:
    """Lays files out as `hf_hub_download` does, with blobs that all repositories share."""

    def __init__(self, root, files):
        self.root, self.files, self.asked = root, files, []

    def download(self, repository, file, revision=None):
        self.asked.append((file, revision))
        own, name = self.root / f"models--{repository.replace('/', '--')}", f"{len(self.asked):02}"
        paths = self.root / "blobs" / name / name, own / "blobs" / name, own / "snapshots/c0" / file
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        paths[0].write_bytes(self.files[file])
        paths[1].symlink_to(paths[0]), paths[2].symlink_to(paths[1])
        return str(paths[2])


@pytest.mark.posix
def test_external_data_is_fetched_from_the_same_revision(tmp_path, monkeypatch):
    files = {"onnx/m.onnx": with_external_data("data/w.bin"), "onnx/data/w.bin": X.tobytes()}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", (hub := Hub(tmp_path, files)).download)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    assert main(["run", "hf://owner/repo/onnx/m.onnx", "-i", "x.npy", "-o", "out.npz"]) == 0
    assert hub.asked == [("onnx/m.onnx", None), ("onnx/data/w.bin", "c0")]
    assert_same(np.load("out.npz")["y"], 2 * X)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/7", "refs%2Fpr%2F7"])
def test_load_takes_a_model_of_the_hub_at_a_revision(tmp_path, monkeypatch, revision):
    files = {"onnx/m.onnx": with_external_data("w.bin"), "onnx/w.bin": X.tobytes()}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", (hub := Hub(tmp_path, files)).download)
    assert_same(tl.load(f"hf://owner/repo@{revision}/onnx/m.onnx")(X), 2 * X)
    assert hub.asked == [("onnx/m.onnx", revision.replace("%2F", "/")), ("onnx/w.bin", "c0")]


def test_load_takes_an_open_file(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(with_external_data("w.bin"))
    (tmp_path / "w.bin").write_bytes(X.tobytes())
    with path.open("rb") as file:
        assert_same(tl.load(file)(X), 2 * X)
    with gzip.open(io.BytesIO(gzip.compress(path.read_bytes()))) as packed:
        assert_same(tl.load(packed, external_data={"w.bin": X.tobytes()})(X), 2 * X)
    with pytest.raises(ModelError, match="closed file"):
        tl.load(file)
    with path.open() as text, pytest.raises(tl.errors.InputError, match='as with "rb"'):
        tl.load(text)


@pytest.mark.parametrize("location", ["../../../blobs/01/01", "{}/blobs/01/01", "link.bin"])
@pytest.mark.posix
def test_external_data_cannot_name_the_rest_of_that_cache(tmp_path, location):
    files = {"w.bin": X.tobytes(), "m.onnx": with_external_data(location.format(tmp_path))}
    (hub := Hub(tmp_path, files)).download("another/model", "w.bin")
    path = hub.download("owner/repo", "m.onnx")
    (tmp_path / "notes").write_bytes(X.tobytes())
    (tmp_path / "models--owner--repo/snapshots/c0/link.bin").symlink_to(tmp_path / "notes")
    with pytest.raises(ModelError, match="expected a file in the model's folder"):
        tl.load(path)
