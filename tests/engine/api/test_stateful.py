"""`model.stateful()`, beside ONNX Runtime with the state fed back by hand."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

import thunkline as tl
from support import assert_same, decoders, decoding_attention, f32, floats, i64, models, run_python
from support.contrib import DOMAIN, with_domain
from support.decoders import PAIRS, Carried, small_decoder
from support.devices import to_device
from support.graphs import make_graph, make_model, node, peer_session
from thunkline.errors import InputError, UnsupportedError

ROWS = np.float32, ["batch", "past", 3]
NEW = np.float32, ["batch", "new", 3]


def step(count, past, batch=1):
    tokens = np.random.default_rng([count, past]).integers(decoders.WORDS, size=(batch, count))
    return decoders.feeds_for(tokens, past)


def peer_decoder(batch=1, dtype=np.float32):
    return Carried(peer_session(small_decoder(dtype)), PAIRS, decoders.empty_cache(batch, dtype))


def assert_alike(ours, theirs, feeds, tolerance=1e-4):
    assert_same(ours.run(feeds), theirs.run(feeds), tolerance)
    assert_same(ours.state, theirs.state, tolerance)


def both(model, state, pairs=None, **options):
    """Ours starts from nothing, and the peer from `state`."""
    by_name = {name: name.replace("past", "present") for name in state}
    ours = tl.load(model, **{"debug": True} | options).stateful(pairs)
    return ours, Carried(peer_session(model), pairs or by_name, state)


def copied(stateful, feeds):
    return sum(x.bytes for x in stateful.explain(feeds).copies if x.reason != "poison")


@pytest.fixture(scope="module")
def decoder():
    return tl.load(small_decoder(), debug=True)


def test_a_cache_grows_without_compiling(options, forbid_compiling):
    ours = tl.load(small_decoder(), **options).stateful()
    assert [port.name for port in ours.inputs] == ["input_ids", "attention_mask", "position_ids"]
    assert ([port.name for port in ours.outputs], ours.state) == (["logits"], {})
    for batch in 2, 1:
        theirs, past = peer_decoder(batch), 0
        for count in 5, 1, 1, 66, 1, 1, 200, 1:
            assert_alike(ours, theirs, step(count, past, batch))
            forbid_compiling()
            past += count
        ours.reset()


@pytest.mark.vector_width
def test_a_token_copies_none_of_the_cache():
    decoder = tl.load(small_decoder())

    def copies(past):
        (ours := decoder.stateful()).run(step(past, 0))
        return ours.explain(step(1, past))

    short, long = copies(3), copies(300)
    assert long.copies == short.copies
    written = [task.writes[0] for task in long.tasks if task.writes[0].location in PAIRS]
    assert sorted(map(str, written)) == sorted(f"float32[1,2,1,8] {name}" for name in PAIRS)
    attention = decoding_attention(decoders.DEPTH)
    read = [x.location for task in long.tasks if task.name == attention for x in task.reads[1:3]]
    assert read == list(PAIRS)


def test_a_cache_moves_ever_more_seldom(decoder):
    ours, addresses = decoder.stateful(), []
    for past in range(decoders.POSITIONS):
        ours.run(step(1, past))
        addresses.append(ours._buffers.view(0).ctypes.data)
    assert np.count_nonzero(np.diff(addresses)) == 2


def test_a_cache_of_float16():
    ours, theirs = tl.load(small_decoder(np.float16)).stateful(), peer_decoder(dtype=np.float16)
    for count, past in (4, 0), (1, 4), (1, 5):
        assert_alike(ours, theirs, step(count, past), tolerance=0.05)


def test_beams_are_reordered_through_copies_of_the_state(decoder):
    ours, theirs = decoder.stateful(), peer_decoder(2)
    assert_alike(ours, theirs, step(4, 0, 2))
    for past, beams in (4, [1, 0, 1]), (5, [2, 2]):
        theirs.state = {name: x[beams] for name, x in theirs.state.items()}
        ours.reset({name: x[beams] for name, x in ours.state.items()})
        assert_alike(ours, theirs, step(1, past, len(beams)))
    theirs.state = {name: x[:, :, :3].copy() for name, x in theirs.state.items()}
    ours.reset({name: x[:, :, :3] for name, x in ours.state.items()})
    assert_alike(ours, theirs, step(2, 3, 2))


def test_a_failed_call_leaves_a_growing_cache_as_it_was(decoder):
    ours, theirs = decoder.stateful(), peer_decoder()
    with pytest.raises(InputError, match="index 99 is out of range"):
        ours.run(decoders.feeds_for([[99], [0]], 0))
    assert_alike(ours, theirs, step(3, 0))
    for feeds, message in [
        (decoders.feeds_for([[99]], 3), "index 99 is out of range"),
        (step(1, 3, batch=2), r"(?s)sizes differ.*float32\[1,2,3,8\]\. reset\(\) starts another"),
        (step(1, 3) | {"input_ids": f32([[1]])}, 'input "input_ids": expected int64'),
        (step(1, 3) | {"input_ids": to_device(i64([[1]]))}, "takes arrays in host memory"),
        (step(1, 3) | ours.state, r"expected inputs \['input_ids', 'attention_mask', 'position"),
        ([], "expected a dict of inputs by name"),
    ]:
        with pytest.raises(InputError, match=message):
            ours.run(feeds)
    assert_alike(ours, theirs, step(1, 3))


def test_a_failure_after_the_append_leaves_the_state_as_it_was():
    nodes = [node("Concat", "past x", "present", axis=1), node("Gather", "present i", "y", axis=1)]
    model = make_model(nodes, {"past": ROWS, "x": NEW, "i": i64([0])}, "y present")
    ours, theirs = both(model, {"past": floats(2, 0, 3)})
    assert_alike(ours, theirs, {"x": floats(2, 2, 3), "i": i64([0, 1])})
    with pytest.raises(InputError, match="index 5 is out of range"):
        ours.run({"x": floats(2, 3, 3), "i": i64([0, 5])})
    assert_alike(ours, theirs, {"x": floats(2, 1, 3), "i": i64([0, 2])})


def test_threads_share_a_model_and_take_turns_with_a_state(decoder):
    def text(batch):
        ours, theirs = decoder.stateful(), peer_decoder(batch)
        for past in range(80):
            assert_alike(ours, theirs, step(1, past, batch))

    nodes = [node("Concat", "past x", "present", axis=1)]
    shared = tl.load(make_model(nodes, {"past": ROWS, "x": NEW}, "present")).stateful()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(text, (1, 2, 3)))
        results = pool.map(shared.run, ({"x": np.full((1, 1, 3), n, "f4")} for n in range(300)))
        assert list(results) == [{}] * 300
    assert sorted(shared.state["past"][0, :, 0]) == list(range(300))


@pytest.mark.parametrize("clone", [copy.copy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_goes_on_by_itself(decoder, clone):
    ours, theirs = clone(decoder.stateful()), peer_decoder()
    assert_alike(ours, theirs, step(3, 0))
    fork, their_fork = clone(ours), copy.copy(theirs)
    assert_alike(ours, theirs, step(2, 3))
    assert_alike(fork, their_fork, step(1, 3))
    assert_alike(ours, theirs, step(1, 5))


def test_a_warm_start_neither_parses_nor_compiles(tmp_path):
    onnx.save(small_decoder(), path := tmp_path / "model.onnx")
    script = f"""
        import sys, numpy as np, thunkline as tl
        decoder = tl.load({str(path)!r}).stateful()
        for total in 100, 200:
            ids, mask = np.arange(total - 100, total)[None], np.ones((1, total), int)
            y = decoder.run(dict(input_ids=ids % 40, attention_mask=mask, position_ids=ids))
        heavy = "thunkline.graph.onnx_import", "thunkline.engine.compiler"
        print(y["logits"].sum(), any(name in sys.modules for name in heavy))
    """
    (first, _), second = (run_python(script, THUNKLINE_VERIFY="").split() for _ in "ab")
    assert second == [first, "False"]


def scattering(length):
    nodes = [
        node("TensorScatter", "cache x at", "next"),
        node("ReduceSum", "next", "y", keepdims=0),
    ]
    inputs = {"cache": (np.float32, ["batch", length, 3]), "x": NEW, "at": (np.int64, ["batch"])}
    return make_model(nodes, inputs, "y next", opset=24)


def test_tensor_scatter_writes_in_place(options):
    model, pairs = scattering(500), {"cache": "next"}
    ours, theirs = both(model, {"cache": np.zeros((2, 500, 3), "f4")}, pairs, **options)
    for count, at in (3, [0, 0]), (1, [3, 2]), (2, [1, 498]):
        assert_alike(ours, theirs, feeds := {"x": floats(2, count, 3), "at": i64(at)})
    assert copied(ours, feeds) == 8 * 6  # The sizes
    [plain] = tl.load(model, optimize=options["optimize"]).explain(**feeds, **ours.state).copies
    assert plain.bytes == ours.state["cache"].nbytes


@pytest.mark.parametrize("length", ["past", 300])
def test_group_query_attention_keeps_its_cache_in_place(length, forbid_compiling):
    attention = node(
        "GroupQueryAttention",
        "qkv _ _ past_k past_v lasts total",
        "y present_k present_v",
        domain=DOMAIN,
        num_heads=4,
        kv_num_heads=2,
    )
    caches = dict.fromkeys(("past_k", "past_v"), (np.float32, ["batch", 2, length, 8]))
    inputs = {"qkv": (np.float32, ["batch", "new", 64]), "lasts": (np.int32, ["batch"])}
    inputs |= {"total": (np.int32, []), **caches}
    model = with_domain(make_model([attention], inputs, "y present_k present_v"))
    zeros = np.zeros((2, 2, 0 if length == "past" else length, 8), "f4")
    ours, theirs = both(model, dict.fromkeys(caches, zeros))

    def feeds(count, total):
        """The second sequence is shorter, so its tokens go among the rows that the cache has."""
        lasts = np.int32([total - 1, total - 3])
        return {
            "qkv": floats(2, count, 64, seed=total),
            "lasts": lasts,
            "total": np.int32(total)[...],
        }

    assert_same(*(x.run(feeds(5, 5))["y"][:, :3] for x in (ours, theirs)), 1e-4)
    for total in range(6, 90):
        assert_same(ours.run(feeds(1, total)), theirs.run(feeds(1, total)), 1e-4)
        if total == 6:
            short = copied(ours, feeds(1, 7))
        if total == 7:
            forbid_compiling()
    assert copied(ours, feeds(1, 90)) == short < 1000
    assert_same(*([x[:, :, :87] for x in run.state.values()] for run in (ours, theirs)))


def test_arrays_that_go_in_or_come_out_stay_the_callers():
    given = {"cache": floats(2, 5, 3)}
    ours, theirs = both(scattering("most"), copy.deepcopy(given), {"cache": "next"})
    ours.reset(given)
    held = ours.state
    ours.state["cache"][...] = 0
    assert_alike(ours, theirs, {"x": floats(2, 1, 3), "at": i64([1, 4])})
    assert_same([given, held], [{"cache": floats(2, 5, 3)}] * 2)


def test_a_failure_while_overwriting_refuses_calls_until_a_reset():
    ours, theirs = both(scattering(4), {"cache": np.zeros((2, 4, 3), "f4")}, {"cache": "next"})
    assert_alike(ours, theirs, feeds := {"x": floats(2, 2, 3), "at": i64([0, 1])})
    with pytest.raises(InputError, match="expected updates of shape"):
        ours.run(feeds | {"x": floats(3, 2, 3)})
    assert_same(saved := ours.state, theirs.state)
    with pytest.raises(InputError, match="index 4 is out of range"):
        ours.run(feeds | {"at": i64([0, 3])})
    for use in lambda: ours.run(feeds), lambda: ours.state:
        with pytest.raises(tl.ThunklineError, match=r"overwriting the state; call reset\(\)"):
            use()
    ours.reset(saved)
    assert_alike(ours, theirs, feeds | {"at": i64([2, 2])})


def test_a_size_that_nothing_tells_must_be_given():
    ours = tl.load(scattering("most")).stateful({"cache": "next"})
    with pytest.raises(InputError, match=r'"cache" is float32\[batch,most,3\].* size of axis 1'):
        ours.run({"x": floats(2, 1, 3), "at": i64([0, 0])})


def test_a_recurrent_state_starts_as_zeros_for_the_batch():
    ours = tl.load(models.silero()).stateful({"state": "stateN"})
    theirs = Carried(peer_session(models.silero()), {"state": "stateN"}, {})
    theirs.state = {"state": np.zeros((2, 3, 128), "f4")}
    for seed in range(3):
        assert_alike(ours, theirs, {"input": floats(3, 576, seed=seed) / 4, "sr": i64(16000)})
    feeds = {"input": floats(3, 576), "sr": i64(16000)}
    assert_same(ours.run(feeds | {"sr": 16000}), theirs.run(feeds), 1e-4)


CONSTANTS = {"last": i64([-50]), "zero": i64([0]), "one": i64([1]), "end": i64([2**62])}
CONSTANTS |= {"less": i64([-1]), "four": i64([4])}
JOIN = node("Concat", "past x", "all", axis=1)
#: The nodes that make "present" and "all", and whether a call copies as much at any length.
CHANGES = {
    "a window cut afterwards": ([JOIN, node("Slice", "all last end one", "present")], True),
    "a window cut first": (
        [
            node("Slice", "past last end one", "kept"),
            node("Concat", "kept x", "all", axis=1),
            node("Identity", "all", "present"),
        ],
        True,
    ),
    "the last dropped": ([JOIN, node("Slice", "all zero less one", "present")], True),
    "appended twice": ([JOIN, node("Concat", "all x x", "present", axis=1)], True),
    "the past read later": (
        [node("Concat", "past x", "present", axis=1), node("Neg", "past", "all")],
        True,
    ),
    "a view of the past read later": (
        [
            node("Slice", "past one end one", "view"),
            node("Concat", "past x", "present", axis=1),
            node("Neg", "view", "all"),
        ],
        False,
    ),
    "the end replaced": (
        [
            node("Slice", "past zero four one", "kept"),
            node("Concat", "kept x", "present", axis=1),
            JOIN,
        ],
        False,
    ),
    "prepended": ([JOIN, node("Concat", "x past", "present", axis=1)], False),
    "computed": ([JOIN, node("CumSum", "all one", "present")], False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_state_is_right_however_it_changes(change):
    nodes, is_in_place = CHANGES[change]
    nodes = [*nodes, node("ReduceMax", "all one", "y")]
    model = make_model(nodes, {"past": ROWS, "x": NEW}, "y present", CONSTANTS)
    ours, theirs = both(model, {"past": floats(2, 0, 3)})
    sizes = []
    for seed, count in enumerate([2, 1, 3, 40, 1, 1, 90, 1, 70, 70, 70, 1, 0, 1]):
        assert_alike(ours, theirs, {"x": floats(2, count, 3, seed=seed)})
        sizes.append(copied(ours, {"x": floats(2, 1, 3)}))
    assert (len(set(sizes)) == 1) == is_in_place


def test_states_that_are_constant_swapped_or_decide_sizes():
    nodes = [
        node("Identity", "past_memory", "present_memory"),
        node("Identity", "past_a", "present_b"),
        node("Add", "past_b x", "present_a"),
        node("Add", "past_at one", "present_at"),
        node("Slice", "past_memory past_at present_at one", "y"),
        node("Concat", "past_window x", "all", axis=1),
        node("Slice", "all one end one", "present_window"),
    ]
    state = {"past_a": np.zeros((2, 1, 3), "f4"), "past_b": np.zeros((2, 1, 3), "f4")}
    state |= {"past_at": i64([0]), "past_window": np.zeros((2, 4, 3), "f4")}
    inputs = {name: (x.dtype, x.shape) for name, x in state.items()} | {"past_memory": ROWS}
    outputs = " ".join(name.replace("past", "present") for name in inputs)
    model = make_model(nodes, inputs | {"x": NEW}, f"y {outputs}", CONSTANTS)
    memory = {"past_memory": floats(2, 1000, 3)}
    ours, theirs = both(model, state | memory)
    ours.reset(memory)
    for seed in range(4):
        assert_alike(ours, theirs, feeds := {"x": floats(2, 1, 3, seed=seed)})
    assert copied(ours, feeds) < 1000


def test_branches_may_treat_the_state_differently():
    branches = {
        "then_branch": make_graph([node("Concat", "past x", "a", axis=1)], {}, "a"),
        "else_branch": make_graph([node("Neg", "x", "b")], {}, "b"),
    }
    for graph in branches.values():
        graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    nodes = [node("If", "goes_on", "present", **branches), node("ReduceMax", "present", "y")]
    model = make_model(nodes, {"past": ROWS, "x": NEW, "goes_on": (bool, [1])}, "y present")
    ours, theirs = both(model, {"past": floats(2, 0, 3)})
    for seed, goes_on in enumerate([False, True, True, False, False, True]):
        assert_alike(
            ours, theirs, {"x": floats(2, 2, 3, seed=seed), "goes_on": np.array([goes_on])}
        )


def test_sizes_that_depend_on_data():
    nodes = [
        node("Concat", "past_all x", "present_all", axis=1),
        node("Compress", "x wanted", "chosen", axis=1),
        node("Concat", "past_some chosen", "present_some", axis=1),
        node("Concat", "present_all present_some", "y", axis=1),
    ]
    inputs = {"past_all": ROWS, "past_some": ROWS, "x": NEW, "wanted": (bool, ["new"])}
    model = make_model(nodes, inputs, "y present_all present_some")
    ours, theirs = both(model, dict.fromkeys(("past_all", "past_some"), floats(2, 0, 3)))
    for count in 3, 1, 150, 2:
        assert_alike(ours, theirs, {"x": floats(2, count, 3), "wanted": floats(count) > 0})


def test_a_traced_function_does_not_bake_in_a_call(decoder):
    ours = decoder.stateful()
    theirs, executable = decoder.stateful(), tl.jit(lambda model, feeds: model.run(feeds)["logits"])
    for position in range(3):
        assert_same(executable(ours, step(1, position)), theirs.run(step(1, position))["logits"])


def test_on_a_gpu():
    nodes = [node("Concat", "past x", "present", axis=1), node("Neg", "present", "y")]
    model = make_model(nodes, {"past": ROWS, "x": NEW}, "y present")
    ours, theirs = both(model, {"past": floats(2, 0, 3)}, device="cuda")
    for count in 2, 1, 1:
        assert_alike(ours, theirs, feeds := {"x": floats(2, count, 3)})
    assert any("cuda" in task.stream for task in ours.explain(feeds).tasks)
    zeros = {"cache": np.zeros((2, 4, 3), "f4")}
    ours, theirs = both(scattering(4), zeros, {"cache": "next"}, device="cuda")
    for at in [0, 1], [1, 3]:
        assert_alike(ours, theirs, {"x": floats(2, 1, 3, seed=at[0]), "at": i64(at)})


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"past": "present.0.key"}, r"some of the inputs \['input_ids', .*got \['past'\]"),
        ({"past_key_values.0.key": "nothing"}, r"some of the outputs .*got \['nothing'\]"),
        (["past_key_values.0.key"], "expected a dict from inputs to outputs"),
        ({}, "expected a dict from inputs to outputs"),
    ],
)
def test_wrong_pairs_are_refused(decoder, pairs, message):
    with pytest.raises(InputError, match=message):
        decoder.stateful(pairs)


def test_an_output_must_fit_the_input_that_it_replaces(decoder):
    ours = decoder.stateful(PAIRS | {"past_key_values.0.key": "logits"})
    ours.reset(decoders.empty_cache(1))
    with pytest.raises(InputError, match=r'"logits" cannot replace .* got float32\[1,2,40\]'):
        ours.run(step(2, 0))


def test_what_cannot_have_a_state_says_so(decoder):
    with pytest.raises(InputError, match=r'no input "past\*" has an output "present\*"'):
        tl.load(scattering(4)).stateful()
    with pytest.raises(UnsupportedError, match="is a function"):
        tl.jit(lambda x: x).stateful()
    ours = decoder.stateful()
    with pytest.raises(InputError, match=r"reset: expected a dict of some of .*got \['past'\]"):
        ours.reset({"past": floats(1)})
    with pytest.raises(InputError, match=r"expected float32\[batch,2,past,8\], got float64"):
        ours.reset(decoders.empty_cache(1, np.float64))
    with tl.load(small_decoder()) as model:
        ours = model.stateful()
        ours.run(step(1, 0))
    with pytest.raises(tl.ThunklineError, match="the executable is closed"):
        ours.run(step(1, 1))
