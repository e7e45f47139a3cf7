"""Tiling, workspaces, cleaning, constant and optional inputs, formats, and data-dependent sizes."""

import numba
import numpy as np
import pytest
from numba import cuda

import thunkline as tl
from support import assert_same, f32, floats, i64, run_python, task_names
from support.devices import to_device
from thunkline.errors import InputError, KernelError, TraceError

X = floats(37)
CHUNK = 8


def chunks(x, *others):
    return tl.Tiling((x.size + CHUNK - 1) // CHUNK, data=[CHUNK], threads=CHUNK)


@cuda.jit
def count_on_gpu(x, bins, counts, chunk):
    i = cuda.blockIdx.x * chunk + cuda.threadIdx.x
    if i < x.size:
        cuda.atomic.add(counts, int(abs(x[i])) % bins, 1)


@tl.kernel(
    outputs=lambda x, bins: tl.desc(bins, np.int64),
    tiling=chunks,
    zeroed="counts",
    cuda=count_on_gpu,
)
def count(x, bins, counts, chunk, block):
    for value in x[block * chunk : (block + 1) * chunk]:
        tl.atomic_add(counts, int(abs(value)) % bins, 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_one_op_has_a_body_for_each_device_and_is_cleaned_on_every_run(device, options):
    executable = tl.jit(lambda x: count(x, 3) + 0, device=device, threads=2, **options)
    for x in X, X, floats(0), floats(100):
        assert_same(executable(x), np.bincount(np.int64(abs(x)) % 3, minlength=3))
    tasks = [task for task in executable.explain(X).tasks if "count" in task.place]
    clean, kernel = (task for task in tasks if task.name in ("AtomicAddrClean", "kernel count"))
    assert (clean.name, kernel.blocks, kernel.stream.split(":")[0]) == (
        "AtomicAddrClean",
        5,
        device,
    )


def test_blocks_accumulate_atomically_on_the_workers():
    x = floats(200_000)
    executable = tl.jit(lambda x: count(x, 2), threads=2)
    assert_same(executable(x), np.bincount(np.int64(abs(x)) % 2))


def test_a_single_op_runs_where_its_arrays_are_with_any_size(forbid_compiling):
    for x in X, floats(3):
        assert_same(count(to_device(x), 2).copy_to_host(), count(x, 2))
    forbid_compiling()
    for size in range(100):
        assert count(floats(size), 1 + size % 5).sum() == size


def mark(number):
    def variant(x, out, step, scale, block):
        out[block * step : (block + 1) * step] = number * scale

    return variant


def test_the_tiling_key_selects_a_variant_without_compiling(forbid_compiling):
    def rule(x):
        return tl.Tiling(2, key=np.minimum(x.size // 4, 2), data=((x.size + 1) // 2, 0.5))

    marked = tl.kernel([mark(1), mark(2), mark(3)], outputs=tl.like, tiling=rule)
    assert_same(marked(floats(3)), np.full(3, 0.5, "f4"))
    forbid_compiling()
    assert_same(marked(floats(5)), np.full(5, 1, "f4"))
    assert_same(marked(floats(50)), np.full(50, 1.5, "f4"))


def test_a_key_without_a_variant_is_an_error():
    rule = lambda x: tl.Tiling(1, key=x.size, data=(9, 1.0))  # noqa: E731
    with pytest.raises(InputError, match="expected a tiling key from 0 to 1, got 2"):
        tl.kernel([mark(1), mark(2)], outputs=tl.like, tiling=rule)(floats(2))


def test_workspaces_lie_in_the_arena_and_share_one_clean_task_with_outputs(options):
    @tl.kernel(
        outputs=tl.like,
        workspace=lambda x: (tl.desc((2, x.size), np.float64), x.size + 3),
        zeroed=["out", "sums", "flags"],
    )
    def accumulate(x, out, sums, flags):
        if sums.ctypes.data % 64 or flags.size != x.size + 3:
            raise ValueError
        sums[1] += x
        out += sums[0] + sums[1] + flags.max()

    executable = tl.jit(lambda x: accumulate(accumulate(x)), **options)
    for _ in range(3):
        assert_same(executable(X), X)
    plain = tl.jit(lambda x: accumulate(accumulate(x))).explain(X)
    assert [task.name for task in plain.tasks] == ["AtomicAddrClean", "kernel accumulate"] * 2
    assert plain.arena_bytes == 192 + 640 + 64


def test_the_tiling_rule_says_whether_to_clean():
    @tl.kernel(outputs=tl.like, zeroed="out", tiling=lambda x: tl.Tiling(1, clean=x.size > 2))
    def nothing(x, out, block):
        pass

    names = [task_names(lambda x: nothing(x), floats(size)) for size in (2, 3)]
    assert names == [["kernel nothing"], ["AtomicAddrClean", "kernel nothing"]]


def test_constant_and_optional_inputs_are_not_passed():
    @tl.kernel(outputs=lambda x, *_: tl.like(x), constants={"gain": f32([2, 3])}, optional="bias")
    def affine(x, gain, bias, out):
        out[:] = x * gain
        if bias is not None:
            out += bias

    x = f32([1, 10])
    assert_same(
        [affine(x), affine(x, x), affine(x, bias=None)], [f32([2, 30]), f32([3, 40]), f32([2, 30])]
    )
    [task] = tl.jit(lambda x: affine(x)).explain(x).tasks
    assert [operand.location for operand in task.reads] == ["x", "constant"]


@tl.kernel(outputs=tl.like, formats={"x": "NC1HWC0", "out": "NC1HWC0"})
def add_channel(x, out):
    for block in range(x.shape[1]):
        for lane in range(16):
            out[:, block, :, :, lane] = x[:, block, :, :, lane] + (block * 16 + lane)


def test_a_kernel_sees_storage_and_its_caller_the_logical_shape(options):
    x, channels = floats(2, 19, 3, 2), np.arange(19, dtype="f4")[:, None, None]
    twice = tl.jit(lambda x: add_channel(add_channel(x)), **options)
    assert_same(twice(x), x + 2 * channels)
    first, second = (task for task in twice.explain(x).tasks if task.name.startswith("kernel"))
    assert first.writes[0].type == "float32[2,2,3,2,16]"
    assert second.reads[0].buffer == first.writes[0].buffer


def test_a_reported_shape_is_translated_back_from_storage():
    @tl.kernel(
        outputs=lambda x, panels: tl.desc((x.shape[0], tl.at_most(x.shape[1])), x.dtype),
        formats={"x": "panels", "out": "panels"},
    )
    def leading(x, panels, out):
        out[:] = x
        return panels

    x = floats(3, 40)
    assert_same([leading(x, panels) for panels in (0, 2, 3)], [x[:, :0], x[:, :32], x])
    with pytest.raises(KernelError, match="reported a size of 4, outside its bound of 3"):
        leading(x, 4)


def bounded(x, limit):
    count = tl.at_most(x.shape[0])
    return tl.desc((count, 2), x.dtype), tl.desc(count, np.int64)


@cuda.jit
def above_on_gpu(x, limit, pairs, places, sizes):
    for i in range(x.size):
        if x[i] > limit:
            pairs[sizes[0], 0], pairs[sizes[0], 1], places[sizes[0]] = x[i], -x[i], i
            sizes[0] += 1


@tl.kernel(outputs=bounded, cuda=above_on_gpu, launch=lambda *_: (1, 1))
def above(x, limit, pairs, places):
    count = 0
    for i in np.flatnonzero(x > limit):
        pairs[count, 0], pairs[count, 1], places[count] = x[i], -x[i], i
        count += 1
    return count


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_what_follows_a_bounded_output_runs_on_its_real_size(device, options):
    def function(x, limit):
        pairs, places = above(x, limit)
        return pairs * places[:, None].astype("f4"), pairs.shape[0]

    executable = tl.jit(function, device=device, **options)
    for limit in 0.0, 9.0, -9.0:
        [places] = np.nonzero(limit < X)
        expected = np.stack([X, -X], 1)[places] * f32(places)[:, None]
        assert_same(executable(X, limit), (expected, len(places)))


def test_a_bounded_output_on_a_gpu_costs_one_wait(simulator):
    x = to_device(X)
    above(x, 0.0)[0].copy_to_host()
    simulator.calls.clear()
    pairs, _ = above(x, 0.0)
    assert (simulator.calls["cuStreamSynchronize"], pairs.shape) == (1, ((X > 0).sum(), 2))


def test_reporting_more_than_the_bound_is_an_error():
    @tl.kernel(outputs=lambda x, n: tl.desc(tl.at_most(x.size), x.dtype))
    def claim(x, n, out):
        out[:] = x
        return n

    for count in 38, -1:
        with pytest.raises(KernelError, match=f"claim .*size of {count}, outside its bound of 37"):
            claim(X, count)
    assert_same(claim(X, 2), X[:2])
    with pytest.raises(KernelError, match="expected it to return an integer"):
        claim(X, 2.0)


@pytest.mark.parametrize("role", ["outputs", "workspace"])
@pytest.mark.parametrize(
    ("size", "message"),
    [
        (lambda n: 2 - n, "at least 0, got -2"),
        (lambda n: n * 2**62, "overflows"),
        (lambda n: n * 2**31 * 2**31 * 2 + 1, "overflows"),
        (lambda n: 2**70, "overflows"),
        (lambda n: (n * 2**30, n * 2**30), "too large"),
    ],
)
def test_a_rule_that_gives_an_impossible_size_is_an_error(role, size, message):
    def idle(x, out):
        pass

    executable = tl.kernel(idle, **{role: lambda x: tl.desc(size(x.size), np.uint8)})
    with pytest.raises(InputError, match=message):
        executable(floats(4))


def test_a_size_that_overflows_in_a_later_call_is_an_error():
    @tl.kernel(outputs=lambda n: tl.desc(n * n, np.uint8))
    def square(n, out):
        out[:] = 1

    assert square(3).sum() == 9
    with pytest.raises(InputError, match="overflows"):
        square(2**32)


@numba.njit
def split_signs(x):
    return x[x > 0], (np.outer(x[:2], x[x < 0]).T, x[::2], x), np.abs(x).max(), x.size > 3


@numba.njit(parallel=True)
def squares(x):
    out, total = np.empty_like(x), 0.0
    for i in numba.prange(x.size):
        out[i] = x[i] ** 2
        total += out[i]
    return out, total


@numba.njit("float32(float32[::1])")
def energy(x):
    return (np.sort(x) ** 2).sum() + 0.0


def test_an_njit_function_that_returns_arrays_and_scalars_works_unchanged(options):
    wrapped = tl.kernel(split_signs)

    def function(x, kernel):
        positive, views, peak, is_long = kernel(x * 2)
        return positive / peak, views, is_long

    executable = tl.jit(lambda x: function(x, wrapped), **options)
    for x in X, f32([1, 2]), floats(300):
        assert_same(executable(x), function(x, split_signs))
    assert_same(tl.kernel(energy)(X), energy(X))


def test_prange_works_unchanged():
    out, total = tl.kernel(squares)(X)
    assert_same((out, total), squares(X), 1e-6)


def test_a_parallel_kernel_loads_from_the_cache():
    script = """
        import numba, numpy as np, thunkline as tl

        @tl.kernel
        @numba.njit(parallel=True)
        def total(x):
            result = 0.0
            for i in numba.prange(x.size):
                result += x[i]
            return result

        print(total(np.ones(5)))
    """
    assert [run_python(script) for _ in ("cold", "warm")] == ["5.0"] * 2


def test_returned_arrays_are_released_even_if_the_call_fails():
    script = """
        import numpy as np, thunkline as tl
        from numba.core.runtime import rtsys

        @tl.kernel
        def pair(x):
            return x[x > 0], x[x < 0]

        @tl.jit
        def difference(x):
            return np.subtract(*pair(x))

        for values in [1.0, 2.0, -3.0, -4.0], [1.0, 2.0, -3.0, -4.0, -5.0]:
            try:
                print(difference(np.array(values)))
            except tl.ThunklineError as error:
                print("do not broadcast" in str(error))
        stats = rtsys.get_allocation_stats()
        print(stats.alloc > 0, stats.alloc - stats.free)
    """
    for _ in "cold", "warm":
        assert run_python(script, NUMBA_NRT_STATS=1).split("\n") == ["[4. 6.]", "True", "True 0"]


def test_a_returned_array_goes_to_a_longer_out_but_not_a_shorter():
    @tl.kernel
    def count_to(n):
        return np.arange(n)

    out = np.full(4, 9)
    assert_same((count_to(2, out=out), out), (i64([0, 1]), i64([0, 1, 9, 9])))
    with pytest.raises(InputError, match="too small"):
        count_to(5, out=out)


def copy_body(x, out):
    out[:] = x


@pytest.mark.parametrize(
    ("declarations", "error", "message"),
    [
        ({"zeroed": "x"}, TraceError, "zeroed= expected outputs or workspaces"),
        ({"zeroed": "y"}, InputError, "zeroed= expected some of"),
        ({"formats": {"x": "NCHW4"}}, InputError, "expected a storage format among"),
        ({"formats": {"x": "NHWC"}}, InputError, "at least 3 axes"),
        ({"tiling": lambda x: 2}, TraceError, "then the tiling data, then the block's number"),
        ({"tiling": 2}, InputError, "expected a function for tiling="),
        ({"cuda": copy_body}, InputError, "@cuda.jit ones in cuda="),
        ({"outputs": lambda x: tl.desc(None, x.dtype)}, TraceError, "needs a bound"),
    ],
)
def test_bad_declarations_are_named(declarations, error, message):
    with pytest.raises(error, match=message):
        tl.kernel(copy_body, **{"outputs": tl.like} | declarations)(X)


def test_atomic_add_works_in_the_first_kernel_of_a_process():
    script = """
        import numba, numpy as np, thunkline as tl

        @numba.njit
        def count(x):
            tl.atomic_add(x, 0, 2)

        count(x := np.zeros(1))
        print(x)
    """
    assert run_python(script) == "[2.]"
