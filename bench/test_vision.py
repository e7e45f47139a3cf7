"""Convolutional networks beside ONNX Runtime."""

import pytest

from support.workloads import VISION


@pytest.mark.parametrize("name", VISION)
@pytest.mark.parametrize("threads", [1, 2], ids="{}-thread".format)
def test_network(gate, threads, name):
    """An image model, beside ONNX Runtime."""
    VISION[name].race(gate, threads)
