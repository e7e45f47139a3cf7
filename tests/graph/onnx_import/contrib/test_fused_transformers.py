"""The fused attention and embeddings of ONNX Runtime's transformer optimiser, beside it."""

import numpy as np
import pytest

import thunkline as tl
from support import assert_same, f32, floats, task_names
from support.contrib import check_contrib, contrib_node, levels, run_contrib, weights
from support.graphs import Fixed, assert_like_peer, peer_session

BATCH, LENGTH, PAST, HEADS, DEPTH = 2, 5, 3, 2, 8
WIDTH = HEADS * DEPTH
X = floats(BATCH, LENGTH, 12)
WEIGHTS, BIAS = Fixed(floats(12, 3 * WIDTH) / 3), Fixed(floats(3 * WIDTH))
CACHE = floats(2, BATCH, HEADS, PAST, DEPTH)


def i32(values):
    return np.array(values, np.int32)


def shown(*shape):
    mask = i32(floats(*shape) > -0.5)
    mask[..., 0] = 1
    return mask


def by_peer(operator, *operands, **attributes):
    model, feeds = contrib_node(operator, *operands, **attributes)
    return peer_session(model).run(None, feeds)


ATTENTIONS = {
    "plain": ((), {}),
    "lengths": ((i32([3, 5]),), {"scale": 0.2}),
    "ends and starts": ((i32([4, 5, 1, 2]),), {}),
    "keys": ((shown(BATCH, LENGTH),), {"mask_filter_value": -3.0}),
    "a column": ((i32([[0], [1]]),), {}),
    "queries and keys": ((shown(BATCH, LENGTH, LENGTH),), {"unidirectional": 1}),
    "a bias": ((shown(BATCH, LENGTH), None, floats(1, HEADS, LENGTH, LENGTH)), {}),
    "no past yet": ((), {"unidirectional": 1, "outputs": 2}),
    "a past": ((shown(BATCH, PAST + LENGTH), CACHE), {"unidirectional": 1, "outputs": 2}),
    "deeper values": ((), {"qkv_hidden_sizes": [12, 12, 24]}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_kernel_that_agrees_with_the_peer(name):
    others, attributes = ATTENTIONS[name]
    model, feeds = contrib_node(
        "Attention", X, WEIGHTS, BIAS, *others, num_heads=HEADS, **attributes
    )
    executable = tl.load(model, debug=True)
    assert_like_peer(model, feeds, executable, tolerance=1e-4)
    assert "Attention" in task_names(executable, *feeds.values())


def test_a_mask_for_the_longest_sequence_is_cut_to_size():
    """The peer has it only on a GPU, so it gets the rows and columns in use."""
    mask, total = shown(BATCH, 1, 10, 10), PAST + LENGTH
    operands, attributes = (X, WEIGHTS, BIAS), {"num_heads": HEADS, "outputs": 2}
    expected = by_peer(
        "Attention", *operands, mask[:, 0, PAST:total, :total].copy(), CACHE, **attributes
    )
    assert_same(
        list(run_contrib("Attention", *operands, mask, CACHE, **attributes)), expected, 1e-4
    )


def test_rotary_attention_is_the_peers_rotary_embedding_and_then_attention():
    """The peer has it in one operator only on a GPU."""
    queries, keys, values = np.split(X @ WEIGHTS.array + BIAS.array, 3, axis=-1)
    angles = np.arange(PAST + LENGTH)[:, None] / 10000 ** np.array([0, 0.5])
    tables, heads = (
        (np.array([PAST]), f32(np.cos(angles)), f32(np.sin(angles))),
        {"num_heads": HEADS},
    )
    [queries], [keys] = (
        by_peer("RotaryEmbedding", x.copy(), *tables, rotary_embedding_dim=4, **heads)
        for x in (queries, keys)
    )
    result, *present = by_peer(
        "MultiHeadAttention",
        queries,
        keys,
        values.copy(),
        None,
        None,
        None,
        *CACHE,
        outputs=3,
        **heads,
    )
    actual = run_contrib(
        "Attention",
        X,
        WEIGHTS,
        BIAS,
        None,
        CACHE,
        do_rotary=1,
        rotary_embedding_dim=4,
        outputs=2,
        **heads,
    )
    assert_same(actual, (result, np.stack(present)), 1e-4)


@pytest.mark.parametrize("columns", [(), (3 * WIDTH,)], ids=["per tensor", "per column"])
def test_quantized_attention(columns):
    scales = Fixed(0.01 + abs(floats(*columns)) / 300, np.float32)
    operands = levels(*X.shape), Fixed(weights(12, 3 * WIDTH)), BIAS, f32(0.01), scales
    zeros = np.array(120, np.uint8), Fixed(weights(*columns) // 8)
    mask = shown(BATCH, PAST + LENGTH)
    attributes = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2, "tolerance": 1e-4}
    check_contrib("QAttention", *operands, mask, *zeros, CACHE, **attributes)


def test_packed_inputs_are_attended_to_as_their_parts_are():
    """The peer takes them packed only on a GPU."""
    packed = floats(BATCH, LENGTH, HEADS, 3, DEPTH)
    parts = [packed[:, :, :, n].reshape(BATCH, LENGTH, WIDTH) for n in range(3)]
    [expected] = by_peer("MultiHeadAttention", *parts, num_heads=HEADS)
    for operands in [packed], [parts[0], packed[:, :, :, 1:]]:
        assert_same(run_contrib("MultiHeadAttention", *operands, num_heads=HEADS), expected, 1e-5)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_a_relative_position_bias_has_the_buckets_of_t5(is_bidirectional):
    """The peer has it only on a GPU. These are the distances at which T5's wide buckets begin."""
    table, ahead = floats(HEADS, 32), np.arange(150) - np.arange(150)[:, None]
    if is_bidirectional:
        starts = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
        buckets = np.digitize(abs(ahead), starts) + 16 * (ahead > 0)
    else:
        starts = [*range(1, 17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
        buckets = np.digitize(-ahead, starts)
    operands = Fixed(table.reshape(32, HEADS)), np.array(150), np.array(150)
    attributes = {"max_distance": 128, "is_bidirectional": is_bidirectional}
    assert_same(
        run_contrib("RelativePositionBias", *operands, **attributes), table[None][..., buckets]
    )


IDS, SEGMENTS = i32(levels(BATCH, LENGTH) % 9), i32(levels(BATCH, LENGTH, seed=1) % 2)
SHAPES = (9, WIDTH), (7, WIDTH), (2, WIDTH), (WIDTH,), (WIDTH,)
TABLES = [Fixed(floats(*shape, seed=seed)) for seed, shape in enumerate(SHAPES)]


def test_embeddings():
    check_contrib(
        "EmbedLayerNormalization", IDS, SEGMENTS, *TABLES, shown(BATCH, LENGTH), outputs=3
    )


def test_embeddings_at_given_positions_without_segments_or_a_mask():
    tables = *TABLES[:2], None, *TABLES[3:]
    positions = i32([[6, 0, 1, 1, 3]])
    check_contrib(
        "EmbedLayerNormalization", IDS, None, *tables, None, positions, outputs=2, epsilon=0.1
    )


def test_quantized_embeddings():
    tables = [Fixed(levels(*shape, seed=seed)) for seed, shape in enumerate(SHAPES)]
    scales = [Fixed(n / 300, np.float32) for n in range(1, 6)]
    zeros = [Fixed(100 + 9 * n, np.uint8) for n in range(5)]
    operands = IDS, SEGMENTS, *tables, shown(BATCH, LENGTH), *scales, *zeros
    check_contrib("QEmbedLayerNormalization", *operands, outputs=2)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("Attention", (X, WEIGHTS, BIAS), {"num_heads": 3}, "3 heads do not divide 16"),
        ("Attention", (X, WEIGHTS, floats(5)), {}, r"the shape \[48\] as input 2"),
        ("Attention", (X, WEIGHTS, BIAS), {"qkv_hidden_sizes": [32, 32, 32]}, "cannot split 48"),
        ("Attention", (X, WEIGHTS, BIAS), {"qkv_hidden_sizes": [32, 32, -16]}, "positive sizes"),
        ("Attention", (X, WEIGHTS, BIAS, i32([1, 2, 3])), {}, "lengths of 2 sequences"),
        ("Attention", (X, WEIGHTS, BIAS, shown(BATCH, 4)), {}, r"the shape \[2,5\] as input 3"),
        ("Attention", (X, WEIGHTS, BIAS, shown(BATCH, 1, 4, 4)), {}, "only 4 tokens"),
        ("Attention", (X, WEIGHTS, BIAS, None, CACHE[:1]), {}, "as input 4"),
        ("Attention", (X, WEIGHTS, BIAS), {"past_present_share_buffer": 1}, "no kernel for past"),
        ("EmbedLayerNormalization", (IDS - 9, SEGMENTS, *TABLES), {}, "out of range"),
        ("EmbedLayerNormalization", (IDS, None, *TABLES), {"epsilon": [1.0]}, "expected a number"),
        ("EmbedLayerNormalization", (np.tile(IDS, 2), None, *TABLES), {}, "at most 7 tokens"),
    ],
)
def test_inputs_that_do_not_fit_are_errors(operator, operands, attributes, message):
    with pytest.raises(tl.ThunklineError, match=message):
        run_contrib(operator, *operands, **{"num_heads": HEADS} | attributes)
