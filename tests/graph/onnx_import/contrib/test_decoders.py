"""ONNX Runtime's own attention, rotary embedding and layer norms, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest

import thunkline as tl
from support import assert_same, f32, floats, i64, task_names
from support.contrib import DOMAIN, check_contrib, contrib_node, levels, run_contrib, with_domain
from support.graphs import Fixed, assert_like_peer, make_model, node, one_node, peer_session

HEADS, SHARED, DEPTH, WORDS, POSITIONS, LAYERS = 4, 2, 16, 50, 200, 2
WIDTH = HEADS * DEPTH
ANGLES = np.arange(POSITIONS)[:, None] * 100.0 ** -np.linspace(0, 1, DEPTH // 2)
COSINES, SINES = f32(np.cos(ANGLES)), f32(np.sin(ANGLES))
TOLERANCE = {np.float32: 1e-4, np.float16: 1e-2}
FLOATS = pytest.mark.parametrize("dtype", list(TOLERANCE))


def i32(values):
    return np.array(values, np.int32)


def own(operator, inputs, outputs, **attributes):
    """Here "_" is also an absent output."""
    result = node(operator, inputs, outputs, domain=DOMAIN, **attributes)
    result.output[:] = ["" if name == "_" else name for name in result.output]
    return result


def attention_kernels(executable, *arguments):
    return sum(name.startswith("Attention") for name in task_names(executable, *arguments))


def decoder(dtype):
    """As onnxruntime-genai's builder writes one, without the feed-forward layers."""
    weights = {"scales": floats(WORDS, 2) / 4, "gain": floats(WIDTH), "cos": COSINES, "sin": SINES}
    nodes = [
        node("ReduceSum", "mask [1]", "counts", keepdims=0),
        node("Sub", "counts [1]", "lasts"),
        node("Cast", "lasts", "seqlens", to=onnx.TensorProto.INT32),
        node("Shape", "mask", "sizes"),
        node("Gather", "sizes 1", "columns"),
        node("Cast", "columns", "total", to=onnx.TensorProto.INT32),
        own("GatherBlockQuantized", "table ids scales", "sum0", block_size=32),
        node("SimplifiedLayerNormalization", "sum0 gain", "x0"),
    ]
    for n in range(LAYERS):
        weights[f"in{n}"] = floats(WIDTH, (HEADS + 2 * SHARED) * DEPTH, seed=n) / 8
        weights[f"out{n}"] = floats(WIDTH, WIDTH, seed=n) / 8
        nodes += [
            node("MatMul", f"x{n} in{n}", f"qkv{n}"),
            own(
                "GroupQueryAttention",
                f"qkv{n} _ _ past_k{n} past_v{n} seqlens total cos sin",
                f"mixed{n} present_k{n} present_v{n}",
                num_heads=HEADS,
                kv_num_heads=SHARED,
                do_rotary=1,
                local_window_size=7 if n else -1,
            ),
            node("MatMul", f"mixed{n} out{n}", f"y{n}"),
            own(
                "SkipSimplifiedLayerNormalization", f"sum{n} y{n} gain", f"x{n + 1} _ _ sum{n + 1}"
            ),
        ]
    constants = {name: array.astype(dtype) for name, array in weights.items()}
    constants |= {"table": levels(WORDS, WIDTH // 2), "1": i64(1), "[1]": i64([1])}
    inputs = dict.fromkeys(("ids", "mask"), (np.int64, ["batch", None]))
    inputs |= dict.fromkeys(cache_names("past"), (dtype, ["batch", SHARED, "past", DEPTH]))
    outputs = " ".join([f"x{LAYERS}", *cache_names("present")])
    return with_domain(make_model(nodes, inputs, outputs, constants))


def cache_names(prefix):
    return [f"{prefix}_{part}{layer}" for layer in range(LAYERS) for part in "kv"]


def generate(run, dtype, capacity, prompts, later):
    """Yields what each step specifies: the results of real tokens, and the cache's rows in use."""
    generator, counts = np.random.default_rng(0), np.zeros(len(prompts), int)
    caches = [np.zeros((len(prompts), SHARED, capacity, DEPTH), dtype)] * (2 * LAYERS)
    for new in prompts, *([length] * len(prompts) for length in later):
        counts = counts + new
        ids = generator.integers(WORDS, size=(len(new), max(new)))
        mask = i64(np.arange(max(counts)) < counts[:, None])
        feeds = {"ids": ids, "mask": mask, **dict(zip(cache_names("past"), caches, strict=True))}
        result, *caches = run(feeds)
        yield [
            *(rows[:count] for rows, count in zip(result, new, strict=True)),
            *(rows[:, :count] for c in caches for rows, count in zip(c, counts, strict=True)),
            i64([cache.shape for cache in caches]),
        ]


@pytest.mark.parametrize(
    ("dtype", "capacity"), [(np.float32, 0), (np.float32, 150), (np.float16, 0)]
)
def test_a_decoder_generates_alike_and_compiles_once(dtype, capacity, forbid_compiling):
    model = decoder(dtype)
    executable, peer = tl.load(model, debug=True), peer_session(model)
    runs = lambda feeds: list(executable.run(feeds).values()), lambda feeds: peer.run(None, feeds)
    for prompts, later in ([5], [1, 1, 130, 1, 2]), ([9, 2, 6], [1, 1, 1]):
        steps = (generate(run, dtype, capacity, prompts, later) for run in runs)
        for ours, theirs in zip(*steps, strict=True):
            assert_same(ours, theirs, TOLERANCE[dtype] * 3)
            forbid_compiling()


def test_each_layer_of_a_decoder_has_one_attention_kernel_and_copies_no_shared_key():
    cache = floats(1, SHARED, 199, DEPTH)
    arguments = i64([[3]]), np.ones((1, 200), np.int64), *[cache] * (2 * LAYERS)
    executable = tl.load(decoder(np.float32))
    assert attention_kernels(executable, *arguments) == LAYERS
    assert executable.explain(*arguments).arena_bytes < cache.nbytes


def grouped(lengths, new, past, *optional, total=None, **attributes):
    """The arguments of `check_contrib`, for sequences of `lengths` with their `new` tokens."""
    batch = len(lengths)
    projections = floats(batch, new, WIDTH), *floats(2, batch, new, SHARED * DEPTH)
    caches = floats(2, batch, SHARED, past, DEPTH) if past else [None, None]
    sizes = i32(lengths) - 1, i32(past + new if total is None else total)
    operands = "GroupQueryAttention", *projections, *caches, *sizes, *optional
    return operands, {"num_heads": HEADS, "kv_num_heads": SHARED, "outputs": 3, **attributes}


ROTARY = Fixed(COSINES), Fixed(SINES)
GROUPED = {
    "no past": grouped([5, 3], 5, 0, scale=0.4),
    "not causal": grouped([5, 3], 5, 0, causal=0),
    "interleaved": grouped([8], 3, 5, *ROTARY, do_rotary=1, rotary_interleaved=1),
    "first positions": grouped([3, 3], 3, 0, *ROTARY, i64([[3, 7, 9], [1, 2, 8]]), do_rotary=1),
    "later positions": grouped([8], 3, 5, *ROTARY, i64([[3, 7, 9]]), do_rotary=1),
    "cap and bias": grouped([8], 3, 5, None, None, None, floats(1, HEADS, 3, 8), softcap=1.5),
    "sinks": grouped([8], 3, 5, None, None, None, None, floats(HEADS), local_window_size=4),
    "smooth": grouped([8], 3, 5, smooth_softmax=1),
}


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention(name):
    operands, attributes = GROUPED[name]
    check_contrib(*operands, **attributes)


def test_a_rotation_of_part_of_each_head():
    caches, tables = floats(2, 1, 1, 2, 32), floats(2, 9, 8)
    operands = floats(1, 1, 128), None, None, *caches, i32([2]), i32([3]), *tables
    attributes = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
    check_contrib("GroupQueryAttention", *operands, **attributes)


def test_a_buffer_keeps_the_rows_that_are_not_written():
    operands, attributes = grouped([6, 4], 1, 20, total=6)
    _, _, new, _, past, *_ = operands
    expected = past.copy()
    expected[[0, 1], :, [5, 3]] = new.reshape(2, SHARED, DEPTH)
    assert_same(run_contrib(*operands, **attributes)[1], expected)


@pytest.mark.vector_width
@pytest.mark.parametrize(
    ("new", "attributes"),
    [(1, {}), (20, {}), (1, {"softcap": 1.5}), (1, {"smooth_softmax": 1})],
    ids=str,
)
def test_the_unused_rows_of_a_buffer_may_hold_anything(new, attributes):
    lengths = [45, 21, 44] if new == 1 else [45]
    operands, attributes = grouped(lengths, new, 60, total=45 if new == 1 else 50, **attributes)
    model, feeds = contrib_node(*operands, **attributes)
    [expected, *_] = peer_session(model).run(None, feeds)
    for cache in operands[4:6]:
        for rows, length in zip(cache, lengths, strict=True):
            rows[:, length - new :] = np.nan
    assert_same(peer_session(model).run(None, feeds)[0], expected)
    assert_same(tl.load(model, debug=True)(**feeds)[0], expected, 1e-4)


def test_a_total_that_the_model_computes():
    operands, attributes = grouped([6, 6], 1, 5)
    model, feeds = contrib_node(*operands, **attributes)
    model.graph.node[0].input[6] = "total"
    model.graph.node.insert(0, node("TopK", "totals one", "total where"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(i64([1]), "one"))
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("totals", onnx.TensorProto.INT32, [2])
    )
    assert_like_peer(model, feeds | {"totals": i32([4, 6])})


Q, K, V = floats(2, 3, 16), floats(2, 5, 16), floats(2, 5, 24)
SELF, PAST = floats(3, 2, 3, 16), floats(2, 2, 2, 4, 8)
MULTI_HEAD = {
    "cross": ((Q, K, V, floats(56)), {"scale": 0.2}),
    "cached cross": ((Q, *PAST, floats(48)), {}),
    "lengths": ((Q, K, V, None, i32([2, 0])), {}),
    "lengths and offsets": ((Q, K, V, None, i32([5, 2, 0, 3, 6, 0, 5, 10])), {}),
    "mask and bias": (
        (Q, K, V, None, i32([[1, 0, 1, 1, 0], [0] * 5]), floats(1, 2, 3, 5)),
        {"mask_filter_value": -3.0},
    ),
    "mask by query": ((Q, K, V, None, i32(floats(2, 3, 5) > 0)), {}),
    "past": ((*SELF, floats(48), None, None, *PAST), {"unidirectional": 1, "outputs": 3}),
}


@pytest.mark.parametrize("name", MULTI_HEAD)
def test_multi_head_attention(name):
    operands, attributes = MULTI_HEAD[name]
    model, feeds = contrib_node("MultiHeadAttention", *operands, num_heads=2, **attributes)
    executable = tl.load(model, debug=True)
    assert_like_peer(model, feeds, executable)
    assert attention_kernels(executable, *feeds.values()) == 1


def test_multi_head_attention_in_float16():
    operands = (x.astype(np.float16) for x in (Q, K, V, floats(56)))
    check_contrib("MultiHeadAttention", *operands, num_heads=2, tolerance=2e-3)


def test_multi_head_attention_gives_its_scores():
    operands = *SELF, None, i32([[1, 0, 1], [1, 1, 1]]), floats(1, 1, 3, 3)
    model, feeds = contrib_node(
        "MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs=4
    )
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_like_peer(model, feeds)


PLACES = i64([[3, 0, 19], [7, 8, 9]])


@pytest.mark.parametrize(
    ("x", "positions", "pairs", "attributes"),
    [
        (Q, PLACES, 4, {}),
        (Q.astype(np.float16), i64([4]), 4, {"interleaved": 1}),
        (floats(2, 2, 3, 8), PLACES, 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(x, positions, pairs, attributes):
    tables = map(Fixed, floats(2, 20, pairs, dtype=x.dtype))
    tolerance = TOLERANCE[x.dtype.type]
    check_contrib("RotaryEmbedding", x, positions, *tables, tolerance=tolerance, **attributes)


@FLOATS
def test_layer_norms(dtype):
    # Small numbers show the default epsilon.
    x, skip = (floats(*shape, dtype=dtype) / 200 for shape in ((2, 3, 16), (3, 16)))
    gain, shift, bias = floats(3, 16, dtype=dtype)
    options = {"outputs": 4, "tolerance": TOLERANCE[dtype]}
    check_contrib("SkipLayerNormalization", x, skip, gain, shift, bias, epsilon=0.1, **options)
    check_contrib("SkipSimplifiedLayerNormalization", x, skip, gain, **options)
    model, feeds = one_node("SimplifiedLayerNormalization", x, gain, outputs=2)
    assert_like_peer(model, feeds, tolerance=TOLERANCE[dtype])


def multi_head(*operands, **attributes):
    return ("MultiHeadAttention", *operands), {"num_heads": 2, **attributes}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped([7], 1, 5), "index 6 is out of range"),
        (grouped([0], 1, 5), "out of range"),
        (grouped([8], 1, 5, total=8), r"total_sequence_length of 5 \+ 1, .* got 8"),
        (grouped([6], 1, 5, kv_num_heads=3), r"shape \[1,1,48\] as input 1"),
        (grouped([6], 1, 5, local_window_size=0), "local_window_size"),
        (grouped([6], 1, 5, sliding_window_cache=1), "no kernel for sliding_window_cache"),
        (grouped([6], 1, 5, k_quant_type="PER_TENSOR"), "no kernel for k_quant_type"),
        (grouped([6], 1, 5, *[None] * 9, i32([1])), "no kernel for the input query_seqlens"),
        (multi_head(floats(2, 3, 2, 4, 8)), r"the shape \[2,3,2,3,8\] as input 0"),
        (multi_head(Q, K, V, num_heads=3), "3 heads do not divide 16"),
        (multi_head(Q, K, V, unidirectional=1), "a new key for each query"),
        (multi_head(Q, K, V, None, i32([1, 2, 3])), "lengths of 2 sequences"),
        (multi_head(*SELF, None, None, None, *PAST, i32([2])), "the input past_sequence_length"),
        ((("RotaryEmbedding", Q, PLACES - 1, *floats(2, 20, 4)), {}), "out of range"),
        ((("RotaryEmbedding", Q, PLACES, *floats(2, 20, 2)), {"num_heads": 2}), "4 angles, got 2"),
        ((("SkipLayerNormalization", Q, Q, floats(1)), {}), r"shape \[16\] as input 2"),
    ],
)
def test_bad_nodes_are_refused(case, message):
    operands, attributes = case
    with pytest.raises(tl.ThunklineError, match=message):
        run_contrib(*operands, **attributes)
