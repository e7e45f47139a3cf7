"""Each example runs as a script, and agrees with a reference."""

import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import thunkline as tl
from support import assert_same, decoders, floats, models, run_python
from support.graphs import peer_session

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        path = EXAMPLES / f"{name}.py"
        monkeypatch.setattr(sys, "argv", [str(item) for item in (path, *arguments)])
        return runpy.run_path(path, run_name="__main__"), capsys.readouterr().out

    return run


def test_conjugate_gradient(run):
    names, printed = run("conjugate_gradient")
    assert len(printed.splitlines()) == 3
    b, line = floats(6, 6, dtype=float), 2 * np.eye(6) - np.eye(6, k=1) - np.eye(6, k=-1)
    matrix = np.kron(line, np.eye(6)) + np.kron(np.eye(6), line)
    x, steps = names["solve"](b, 1e-12, 100)
    assert_same(x, np.linalg.solve(matrix, b.ravel()).reshape(6, 6), 1e-9)
    assert (steps <= 36, names["solve"](b, 1e-12, 3)[1]) == (True, 3)


def test_kalman_filter(run):
    names, printed = run("kalman_filter")
    assert printed.count("velocity [ 1.  -0.5]") == 2
    readings = floats(30, 2, dtype=float)
    readings[4] = np.nan
    assert_same(
        names["track"](readings, 0.5, 1.0), names["track"].__wrapped__(readings, 0.5, 1.0), 1e-9
    )
    assert len(names["track"]._plans.loaded) == 1


def test_fit_ode(run):
    _, printed = run("fit_ode")
    assert printed.count("[1.1 0.4 0.3 0.9]") == 2


def test_heat_initial_state(run):
    _, printed = run("heat_initial_state")
    before, after = (float(line.split()[-1]) for line in printed.splitlines())
    assert after < before / 5


def test_fft_filter(run):
    names, printed = run("fft_filter")
    assert all(float(line.split()[-1]) < 1e-2 for line in printed.splitlines())
    arguments = floats(1001, dtype=float), 0.2, 9, 97
    assert_same(names["low_pass"](*arguments), names["low_pass"].__wrapped__(*arguments), 1e-9)
    assert len(names["low_pass"]._plans.loaded) == 1


def test_streaming_vad(run, tmp_path):
    audio = np.int16(floats(512 * 6) * 3000 + 9000 * np.sin(np.arange(512 * 6) / 9))
    with wave.open(str(tmp_path / "audio.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(audio.tobytes())
    names, printed = run("streaming_vad", models.silero(), tmp_path / "audio.wav")
    assert printed.endswith(" of 6 chunks\n")

    # The reference filters the whole stream at once.
    filtered, pole = np.zeros(64 + audio.size, "f4"), 1 / (1 + 2 * np.pi * 100 / 16_000)
    for i, change in enumerate(np.diff(audio / 32768, prepend=0), 64):
        filtered[i] = pole * (filtered[i - 1] + change)
    listen, peer = names["listener"](models.silero()), peer_session(models.silero())
    state = np.zeros((2, 1, 128), "f4")
    for start in range(0, audio.size, 512):
        window = filtered[None, start : start + 576]
        expected, state = peer.run(None, {"input": window, "state": state, "sr": np.array(16_000)})
        assert listen(audio[start : start + 512]) == pytest.approx(expected.item(), rel=1e-3)


def test_generating_text_is_greedy_decoding(run, tmp_path):
    words = [f"w{number}" for number in range(decoders.WORDS)]
    tokenizer = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = Whitespace()
    files = tmp_path / "model.onnx", tmp_path / "tokenizer.json"
    onnx.save(decoders.small_decoder(), files[0])
    tokenizer.save(str(files[1]))

    peer = decoders.Carried(peer_session(files[0]), decoders.PAIRS, decoders.empty_cache(1))
    tokens, past = [3, 1, 4], 0
    for _ in range(100):
        logits = peer.run(decoders.feeds_for([tokens[past:]], past))["logits"]
        past, tokens = len(tokens), [*tokens, logits[0, -1].argmax()]
    assert len(set(tokens)) > 10
    expected = [words[token] for token in tokens]
    assert run("generate_text", *files, "w3 w1 w4")[1].split() == expected

    tokenizer.add_special_tokens([last := [*dict.fromkeys(expected)][8]])
    tokenizer.save(str(files[1]))
    assert run("generate_text", *files, "w3 w1 w4")[1].split() == expected[: expected.index(last)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_histogram(run, device):
    names, printed = run("histogram", device)
    x = np.random.default_rng(0).standard_normal(5000)
    counts = [int(line.split()[0]) for line in printed.splitlines()]
    assert counts == np.histogram(x, 12, (-3, 3))[0].tolist()
    histogram = tl.jit(names["histogram"], device=device, debug=True)
    for size in 0, 1500, 1500:
        assert_same(histogram(x[:size], -1.0, 2.0, 5), np.histogram(x[:size], 5, (-1, 2))[0])


def test_detections(run):
    names, printed = run("detections")
    assert [line for line in printed.splitlines() if "found" in line] == [
        f"{count} found" for count in (3, 0, 1)
    ]
    found = names["detect"](names["scene"](4, seed=1), 0.5, 0.45)
    assert sorted(found["classes"]) == [0, 1, 2, 3]
    assert (np.diff(found["scores"]) <= 0).all()
    centres = (found["boxes"][:, 0] + found["boxes"][:, 2]) / 2
    np.testing.assert_allclose(centres, 100 + 150 * found["classes"], atol=8)


@pytest.mark.slow
def test_embedding_on_two_dask_workers_equals_a_local_run():
    script = f"""
        import numpy as np
        from distributed import Client, LocalCluster
        exec(open({str(EXAMPLES / "embed_on_dask.py")!r}).read().partition("def main")[0])

        embed, work = embedder({models.minilm()!r}), batches({models.minilm_tokenizer()!r}, CORPUS)
        local = np.concatenate([embed(*batch) for batch in work])
        settings = dict(n_workers=2, threads_per_worker=1, dashboard_address=None)
        with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
            remote = embed_on(client, embed, work * 4)
            busy = client.run(lambda dask_worker: dask_worker.state.executed_count)
        print(np.array_equal(remote, np.tile(local, (4, 1))), sum(map(bool, busy.values())))
        print(*np.argsort(local @ local.T)[:, -2])
    """
    assert run_python(script, timeout=400).splitlines() == ["True 2", "2 5 0 7 6 1 4 3"]
