"""The scheduler's streams and waits, held against the plan checker."""

import dataclasses

import numpy as np
import pytest

import thunkline as tl
from support import floats
from thunkline.base.abi import Stream
from thunkline.engine.schedule.checker import find_fault
from thunkline.engine.tasks.commands import Segment, WaitEvent
from thunkline.engine.tasks.steps import Synchronize

LARGE = floats(200, 100)


def across_devices(a, b):
    first = np.exp(a).sum(0)
    second = tl.on_device(np.tanh(b * first), "cuda:1")
    return first, tl.on_device(second.sum(0) + 1, "cpu") * a, (second * 2).sum(1)


@pytest.fixture(scope="module")
def instance():
    return tl.jit(across_devices, device="cuda")._bind((LARGE, LARGE), {})


def order_of(instance):
    [order] = instance.loaded.blueprint.schedule.orders
    return order


def bound(instance):
    evaluate = instance.loaded.blueprint.evaluator(instance, 0)
    return evaluate, instance.loaded.blueprint.locator(instance, 0, evaluate)


def fault_of(instance, steps=None, locate=None):
    evaluate, located = bound(instance)
    return find_fault(steps or order_of(instance).steps, evaluate, locate or located)


def without(steps, doomed):
    return [
        dataclasses.replace(step, commands=without(step.commands, doomed))
        if isinstance(step, Segment)
        else step
        for step in steps
        if step is not doomed
    ]


def test_deleting_any_wait_is_found(instance):
    schedule, evaluate = order_of(instance), bound(instance)[0]
    assert fault_of(instance) is None
    waits = [step for step in schedule.flat_steps() if isinstance(step, WaitEvent | Synchronize)]
    assert len(waits) > 10
    assert all(evaluate(wait.active) for wait in waits)
    faults = [fault_of(instance, without(schedule.steps, wait)) for wait in waits]
    assert all(faults)
    assert any(
        "reduce_add [sum at" in f and "may read before the write of upload" in f for f in faults
    )


def test_bytes_reused_too_early_are_found(instance):
    _, locate = bound(instance)
    assert "reuses bytes" in fault_of(instance, locate=lambda buffer: (locate(buffer)[0], 0))


def test_a_read_before_its_write_is_found():
    instance = tl.jit(lambda x: np.exp(x).sum(), optimize=False)._bind((LARGE,), {})
    assert "that no earlier step writes" in fault_of(instance, order_of(instance).steps[::-1])


def test_transfers_overlap_compute_and_implied_waits_are_dropped():
    def chain(a, b):
        early = np.exp(a).sum(0)
        return early, (np.tanh(b) * early).sum(1)

    [segment] = order_of(tl.jit(chain, device="cuda")._bind((LARGE, LARGE), {})).segments
    compute = [step.name.split()[0] for step in segment.commands if step.stream is Stream.COMPUTE]
    # Each kernel waits for its own upload alone, and the end only for the last download.
    assert " ".join(compute) == "record wait total exp record wait total tanh record wait"
    downloads = [step.name for step in segment.commands if step.stream is Stream.DOWNLOAD]
    assert downloads == ["wait", "download", "wait", "download", "record"]
