"""Runs the trips of a loop of stencils as wavefronts over its rows.

A *band* is some trips that pass over the rows together. Each thread takes a band, and follows the
thread that has the one before.
"""

from __future__ import annotations

from ...base.abi import ALIGNMENT
from ..compiler.intrinsics import atomic_load, atomic_store, call, pause, row
from ..layouts.sequential import SWEEP_STEP, SWEEPS, WHOLE_LOOP
from .thread_pool import sched_yield

_HEAD, _STEPS = WHOLE_LOOP.itemsize, WHOLE_LOOP.itemsize + SWEEPS.itemsize
_INTERRUPTED = 1
_SPINS_PER_YIELD = 64


def sweep(block: int, begin: int, end: int) -> int:
    """Runs the bands from `begin` to `end`. `progress` must be cleared between runs."""
    head, job = row(WHOLE_LOOP, block, 0), row(SWEEPS, block + _HEAD, 0)
    chunk, lag, count = job.chunk, job.lag, job.count
    # A band's last step is this many waves behind its first.
    behind = (job.together * count * lag + chunk - 1) // chunk
    waves = (job.rows + chunk - 1) // chunk + behind
    for band in range(begin, end):
        steps = min(job.together, job.trips - band * job.together) * count
        own = job.progress + band % job.slots * ALIGNMENT
        before = job.progress + (band + job.slots - 1) % job.slots * ALIGNMENT
        for wave in range(waves):
            needed, spins = (band - 1) * waves + min(wave + 1 + behind, waves), 0
            while True:
                if spins % _SPINS_PER_YIELD == 0 and call(head.poll, block, 0, 0):
                    return _INTERRUPTED
                if not head.job or atomic_load(before) >= needed:
                    break
                spins += 1
                pause()
                if spins % _SPINS_PER_YIELD == 0:
                    sched_yield()
            for number in range(steps):
                step = row(SWEEP_STEP, block + _STEPS, number % count)
                first = wave * chunk - number * lag - step.base
                if max(first, 0) < min(first + chunk, step.rows):
                    call(
                        step.kernel,
                        block + step.block,
                        max(first, 0),
                        min(first + chunk, step.rows),
                    )
            atomic_store(own, band * waves + wave + 1)
    return 0
