"""A server's life in one process: calls on three threads, compiles, loads, forks and interrupts.

`python -m support.soak SECONDS` checks each result against NumPy. It prints, as JSON, how often it
did each thing, and what the process held at twenty times.
"""

import collections
import contextlib
import faulthandler
import gc
import json
import mmap
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import psutil

import thunkline as tl
from support import assert_same, floats
from support.interrupts import Interrupt
from support.stateful_models import NEW, appending, overwriting, product
from thunkline.base.system import return_free_memory

SAMPLES = 20
# Each is exact, so any nest of them agrees with NumPy.
UFUNCS = np.abs, np.negative, np.floor, np.ceil, np.trunc, np.rint, np.sign
W = floats(256, 256) / 16


def ramp(x, trips):
    return tl.repeat(trips, lambda s: s + 1, x[x >= 0]) * 2


def count_in(stateful):
    """Returns how many calls a state has seen, on which all of its tensors must agree."""
    counts = {abs(x.sum(dtype="f8") / NEW.sum()) for x in stateful.state.values()} or {0}
    assert len(counts) == 1 and (count := counts.pop()) == int(count), counts  # noqa: RUF018
    return count


class Server:
    def __init__(self, folder):
        self.path, self.counts = Path(folder, "model.onnx"), collections.Counter()
        self.function, self.model = tl.jit(ramp, threads=2), tl.load(product(W, W.T))
        self.shared, self.own = (tl.load(appending()).stateful() for _ in range(2))
        self.overwritten = tl.load(overwriting()).stateful()
        self.reserved = collections.deque(maxlen=3)
        self.is_over = self.is_armed = False
        for _ in range(3):
            self.reserve()
        self.call()

    def reserve(self):
        """Moves 3 GiB of address space, so that new code comes to lie far from the old."""
        self.reserved.append(mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0))

    def call(self):
        x = np.arange(-1, random.choice([3, 500, 100_000]), dtype="f4")
        trips = random.randrange(3)
        assert np.array_equal(self.function(x, trips), (x[1:] + trips) * 2)
        x = W[: random.randrange(1, 9)]
        assert np.abs(self.model(x) - np.einsum("ij,kj", np.einsum("ij,jk", x, W), W)).max() < 1e-4
        self.shared.run({"new": NEW})
        if count_in(self.shared) > 50:
            self.shared.reset()

    def advance(self):
        """Runs the two states that only this thread has, and whose counts it therefore knows."""
        for stateful in self.own, self.overwritten:
            try:
                before = count_in(stateful)
            except tl.ThunklineError as error:
                assert stateful is self.overwritten and "call reset()" in str(error)
                before = np.inf
            if before > 50:
                stateful.reset()
            else:
                stateful.run({"new": NEW})
                assert count_in(stateful) == before + 1

    def compile(self):
        a, b, c, d, e, f = random.choices(UFUNCS, k=6)
        x = np.arange(-20, 20) / 4

        def nest(x):
            return a(b(c(d(e(f(x) + x) * x) - x) + x) - x)

        executable = tl.jit(nest)
        with contextlib.suppress(Interrupt):
            executable(x)
        assert_same(executable(x), nest(x))

    def load(self):
        w = W + np.float32(random.random())
        self.path.write_bytes(product(w).SerializeToString())
        executable = tl.load(self.path)
        with contextlib.suppress(Interrupt):
            executable(W[:2])
        assert_same(executable(W[:2]), np.einsum("ij,jk", W[:2], w), 1e-3)

    def fork(self):
        """The child works on a new thread too, which would wait for any lock that was left held."""
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(120)
            with exiting_on_failure():
                self.call()
                work = exiting_on_failure()(random.choice([self.compile, self.load, self.advance]))
                (thread := threading.Thread(target=work)).start()
                thread.join()
            os._exit(0)
        _, status = os.waitpid(child, 0)
        assert status == 0, status

    def interrupt(self):
        """Has a timer's handler raise somewhere in one kind of work."""
        work, seconds = random.choice(
            [(self.call, 0.002), (self.advance, 0.001)] * 8
            + [(self.compile, 0.1), (self.load, 0.05)]
        )
        with contextlib.suppress(Interrupt):
            try:
                self.is_armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, seconds))
                work()
            finally:
                self.is_armed = False

    def on_timer(self, *unused):
        if self.is_armed:
            self.is_armed = False
            self.counts["interrupts that landed"] += 1
            raise Interrupt

    def keep_calling(self, name):
        with exiting_on_failure():
            while not self.is_over:
                self.call()
                self.counts[name] += 1
                time.sleep(0.002)


@contextlib.contextmanager
def exiting_on_failure():
    try:
        yield
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def holdings():
    gc.collect()
    return_free_memory()
    process = psutil.Process()
    memory = process.memory_info()
    return {
        "private": memory.rss - memory.shared,
        "address space": memory.vms,
        "mappings": len(process.memory_maps(grouped=False)),
        "files": process.num_fds(),
        "threads": process.num_threads(),
    }


def soak(seconds, folder):
    server, samples = Server(folder), []
    signal.signal(signal.SIGALRM, server.on_timer)
    threads = [threading.Thread(target=server.keep_calling, args=[f"thread {n}"]) for n in (1, 2)]
    for thread in threads:
        thread.start()
    rare = [server.compile, server.load, server.fork, server.reserve]
    steps, start = rare + [server.call, server.advance, server.interrupt] * 20, time.monotonic()
    while len(samples) < SAMPLES:
        faulthandler.dump_traceback_later(180, exit=True)
        for step in random.sample(steps, len(steps)):
            step()
            server.counts[step.__name__] += 1
        due = int(SAMPLES * (time.monotonic() - start) / seconds)
        if due > len(samples):
            samples += [holdings()] * (min(due, SAMPLES) - len(samples))
    server.is_over = True
    for thread in threads:
        thread.join()
    return {"counts": server.counts, "samples": samples}


if __name__ == "__main__":
    faulthandler.enable()
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    sys.unraisablehook = lambda lost: lost.exc_type is Interrupt or sys.__unraisablehook__(lost)
    with tempfile.TemporaryDirectory() as folder, exiting_on_failure():
        os.environ |= {"THUNKLINE_CACHE_DIR": folder, "THUNKLINE_CACHE_BYTES": str(64 << 20)}
        print(json.dumps(soak(float(sys.argv[1]), folder)))
