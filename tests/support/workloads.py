"""The real models at the sizes that the gates time, with their limits against ONNX Runtime."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import thunkline as tl

from . import models, run_python
from .graphs import peer_session

_START = """
    import numpy as np
    import thunkline as tl
    tl.load({path!r}).run(dict(np.load("feeds.npz")))
"""


@dataclass(frozen=True)
class Workload:
    path: Callable
    feeds: Callable
    limit: float
    #: Enough to make a round of timing long beside the clock's noise.
    calls: int
    #: Of a quantised model: the float32 model that it was made from.
    original: Callable | None = None

    def assert_agrees(self, ours, theirs, feeds):
        """A quantised model's first output is as near to the original's as ONNX Runtime's is.

        It cannot be held to that output itself: one rounding the other way changes later ones.
        """
        if self.original is None:
            models.assert_agrees(ours, theirs)
            return
        first, exact = next(iter(ours.values())), peer_session(self.original()).run(None, feeds)[0]
        error = np.linalg.norm(theirs[0] - exact)
        assert np.linalg.norm(first - exact) <= 1.1 * error
        assert np.linalg.norm(first - theirs[0]) <= error / 2

    def contestants(self, threads):
        """A call of ours and one of ONNX Runtime's, which are checked to agree."""
        feeds = self.feeds()
        ours = functools.partial(tl.load(self.path(), threads=threads).run, feeds)
        peer = functools.partial(peer_session(self.path(), threads).run, None, feeds)
        self.assert_agrees(ours(), peer(), feeds)
        return ours, peer

    def race(self, gate, threads):
        contestants = self.contestants(threads)
        gate.compare(*contestants, at_most=self.limit, calls=self.calls, threaded=threads > 1)

    def starter(self, folder, warm):
        """A function that runs a new process as far as its first result."""
        np.savez(folder / "feeds.npz", **self.feeds())
        script = _START.format(path=str(self.path()))

        def start():
            cache = folder if warm else tempfile.mkdtemp(dir=folder)
            run_python(script, cwd=folder, THUNKLINE_CACHE_DIR=cache)

        return start


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="thunkline-models-")


@functools.cache
def _resnet():
    path = Path(_scratch().name, "resnet50.onnx")
    onnx.save(models.with_random_weights("resnet50"), path)
    return path


def _minilm(batch, length):
    feeds = functools.partial(models.minilm_feeds, batch, length)
    return Workload(models.minilm, feeds, 0.9, 1500 // (batch * length))


def _ocr(stage, width, calls):
    path = functools.partial(models.ocr, stage)
    return Workload(path, lambda: {"x": models.image(1, 3, 48, width)}, 0.75, calls)


def _exported(name, scheme, feeds, limit, calls):
    original = models.minilm if name == "minilm" else functools.partial(models.exported, name)
    if scheme is None:
        return Workload(original, feeds, limit, calls)
    return Workload(lambda: models.quantized(name, scheme), feeds, limit, calls, original)


@functools.cache
def after_a_prompt(tokens, past):
    """SmolLM2's feeds with a cache of its own making. A random one would magnify all rounding."""
    feeds = models.smollm2_feeds(tokens, past)
    if not past:
        return feeds
    _, *cache = peer_session(models.exported("smollm2")).run(None, models.smollm2_feeds(past))
    return feeds | dict(zip([name for name in feeds if "past" in name], cache, strict=True))


def _smollm2(scheme, tokens, past, limit):
    feeds = functools.partial(after_a_prompt, tokens, past)
    return _exported("smollm2", scheme, feeds, limit, 10 if tokens == 1 else 2)


def _photo():
    return {"pixel_values": models.image(1, 3, 224, 224)}


def _speech():
    return {"input_features": models.image(1, 80, 3000)}


SEQUENCES = {
    "minilm-1x16": _minilm(1, 16),
    "minilm-1x128": _minilm(1, 128),
    "minilm-8x64": _minilm(8, 64),
    "silero": Workload(models.silero, models.silero_feeds, 0.5, 1000),
}
VISION = {
    "classifier": _ocr("classifier", 192, 200),
    "recogniser": _ocr("recogniser", 320, 15),
    "resnet50": Workload(_resnet, lambda: {"gpu_0/data_0": models.image(1, 3, 224, 224)}, 1.0, 4),
}
_SENTENCE = SEQUENCES["minilm-1x128"].feeds
#: Most need PyTorch.
SERVED = {
    "smollm2-4-bit-token": _smollm2("4-bit", 1, 128, 0.6),
    "smollm2-4-bit-prompt": _smollm2("4-bit", 128, 0, 0.9),
    "smollm2-int8-token": _smollm2("int8", 1, 128, 0.7),
    "smollm2-token": _smollm2(None, 1, 512, 0.8),
    "minilm-int8": Workload(models.minilm_int8, _SENTENCE, 0.9, 20, models.minilm),
    "minilm-4-bit": _exported("minilm", "4-bit", _SENTENCE, 0.9, 20),
    "resnet50-qdq": _exported("resnet50", "qdq", _photo, 1.0, 10),
    "resnet50-qoperator": _exported("resnet50", "qoperator", _photo, 1.0, 10),
    "whisper-encoder": _exported("whisper-encoder", None, _speech, 0.9, 1),
}
