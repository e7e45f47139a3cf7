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

    def contestants(self, threads):
        """A call of ours and one of ONNX Runtime's, which are checked to agree."""
        feeds = self.feeds()
        ours = functools.partial(tl.load(self.path(), threads=threads).run, feeds)
        peer = functools.partial(peer_session(self.path(), threads).run, None, feeds)
        models.assert_agrees(ours(), peer())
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
