"""A small decoder of two layers with a key-value cache, under the names that exporters use."""

import numpy as np
import onnx

from support import floats, i64
from support.graphs import make_model, node

HEADS, DEPTH, WORDS, LAYERS, POSITIONS = 2, 8, 40, 2, 400
WIDTH = HEADS * DEPTH
PARTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
PAIRS = {f"past_key_values.{part}": f"present.{part}" for part in PARTS}


def small_decoder(dtype=np.float32):
    weights = {"words": floats(WORDS, WIDTH), "places": floats(POSITIONS, WIDTH)}
    weights["head"] = floats(WIDTH, WORDS)
    nodes = [
        node("Gather", "words input_ids", "what"),
        node("Gather", "places position_ids", "where"),
        node("Add", "what where", "x0"),
        node("Cast", "attention_mask", "real", to=onnx.TensorProto.BOOL),
        node("Unsqueeze", "real middle", "padding"),
        node("Shape", "input_ids", "length", start=1),
        node("Concat", "length one", "rows", axis=0),
        node("Expand", "padding rows", "seen"),
    ]
    for n in range(LAYERS):
        for seed, name in enumerate("qkv", 3 * n):
            weights[f"w{name}{n}"] = floats(WIDTH, WIDTH, seed=seed) / 3
            nodes.append(node("MatMul", f"x{n} w{name}{n}", f"{name}{n}"))
        nodes += [
            node(
                "Attention",
                f"q{n} k{n} v{n} seen past_key_values.{n}.key past_key_values.{n}.value",
                f"mixed{n} present.{n}.key present.{n}.value",
                is_causal=1,
                q_num_heads=HEADS,
                kv_num_heads=HEADS,
            ),
            node("Add", f"x{n} mixed{n}", f"x{n + 1}"),
        ]
    nodes.append(node("MatMul", f"x{LAYERS} head", "logits"))
    inputs = {
        "input_ids": (np.int64, ["batch", "tokens"]),
        "attention_mask": (np.int64, ["batch", "total"]),
        **dict.fromkeys(PAIRS, (dtype, ["batch", HEADS, "past", DEPTH])),
        "position_ids": (np.int64, ["batch", "tokens"]),
    }
    constants = {name: x.astype(dtype) for name, x in weights.items()}
    constants |= {"middle": i64([1, 2]), "one": i64([1])}
    return make_model(nodes, inputs, " ".join(["logits", *PAIRS.values()]), constants, opset=23)


def empty_cache(batch, dtype=np.float32):
    return dict.fromkeys(PAIRS, np.zeros((batch, HEADS, 0, DEPTH), dtype))


def feeds_for(tokens, past):
    """For rows of tokens that follow `past` others."""
    tokens = i64(tokens)
    batch, count = tokens.shape
    return {
        "input_ids": tokens,
        "attention_mask": np.ones((batch, past + count), np.int64),
        "position_ids": np.tile(np.arange(past, past + count), (batch, 1)),
    }


class Carried:
    """ONNX Runtime's session, with each output of `pairs` fed back by hand."""

    def __init__(self, session, pairs, state):
        self.session, self.pairs, self.state = session, pairs, state

    def run(self, feeds):
        names = [output.name for output in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, feeds | self.state), strict=True))
        self.state = {name: outputs[output] for name, output in self.pairs.items()}
        return {name: x for name, x in outputs.items() if name not in self.pairs.values()}
