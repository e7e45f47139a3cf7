"""Damages small valid models. Each must then give a result or a `ThunklineError`, and nothing else.

They run in a child process with limits on memory and time. `make fuzz` runs this module.
"""

import argparse
import faulthandler
import functools
import random
import subprocess
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import thunkline as tl
from support import classical, fused_seeds, values
from support.conformance import as_value, cases
from thunkline.graph.onnx_import.operators.conversion import OPERATORS

SECONDS, BYTES = 60, 6 << 30
INTEGERS = [0, 1, -1, 2, -2, 3, 7, 65, 1000, -1000, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-30, 1e30, 1e6, float("nan"), float("inf")]
TEXTS = [b"", b"\xff", b'"); import os #', b"{0}", b"../x", b"SAME_UPPER", b"...,...->ab", b"max"]
TEXTS += [b"LEAF", b"BRANCH_EQ", b"SOFTMAX", b"oak"]
_RETYPINGS = [
    helper.make_sequence_type_proto,
    helper.make_optional_type_proto,
    lambda inner: helper.make_map_type_proto(onnx.TensorProto.INT64, inner),
    lambda inner: helper.make_tensor_type_proto(onnx.TensorProto.STRING, None),
    lambda inner: onnx.TypeProto(),
]


@functools.cache
def originals():
    """Groups of pairs of a model and its feeds. Each entry is drawn equally often."""
    standard = list(_node_cases())
    others = [(model, calls[0]) for model, calls in values.EXAMPLES.values()]
    return standard, standard, standard, fused_seeds.seeds(), list(classical.seeds()), others


def _node_cases():
    """The first small case of each operator, and some more of those with many."""
    seen = Counter()
    for name, case in sorted(cases().items()):
        graph, given = case.model.graph, as_value(list(case.data_sets[0][0]))
        last = graph.node[-1]
        operator = f"{last.domain}::{last.op_type}".removeprefix("::")
        is_small = all(not isinstance(x, np.ndarray) or x.size < 600 for x in given)
        if is_small and operator in OPERATORS and "expanded" not in name:
            seen[operator] += 1
            if seen[operator] in (1, 4, 9, 16, 25):
                yield case.model, {port.name: x for port, x in zip(graph.input, given, strict=True)}


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _graphs(attribute.g)


def _changed(r, item):
    if isinstance(item, np.ndarray):
        return _changed_array(r, item)
    if not item or r.random() < 0.2:
        return r.choice([None, [], {}, [None], np.zeros(2, "f4")])
    if isinstance(item, dict):
        return item | {r.choice([*item, *INTEGERS, "", 0.5]): r.choice([*FLOATS, "", None, [1]])}
    item = list(item)
    item.insert(r.randint(0, len(item)), _changed(r, item.pop()))
    return item


def _changed_array(r, array):
    array, choice = np.array(array), r.randrange(5)
    if choice == 0 or not array.size:
        return np.resize(array, [r.choice([0, 1, 2, 3, 5]) for _ in range(r.randint(0, 5))])
    if choice == 1:
        if array.dtype.hasobject or r.random() < 0.1:
            return np.full(array.shape, r.choice(["oak", 1]), r.choice([object, None]))
        return array.astype(r.choice(["f4", "i8", "?", "u1", "f2"]))
    if choice == 2 and array.ndim:
        return np.delete(array, 0, r.randrange(array.ndim))
    value = np.array(r.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
    value = r.choice([*TEXTS, None, "new"]) if array.dtype.hasobject else value.astype(array.dtype)
    array.flat[r.randrange(array.size)] = value
    return array


def _change_attribute(r, attribute):
    lists = {
        attribute.INTS: (attribute.ints, INTEGERS),
        attribute.FLOATS: (attribute.floats, FLOATS),
        attribute.STRINGS: (attribute.strings, TEXTS),
    }
    if attribute.type in lists:
        items, pool = lists[attribute.type]
        if items and r.random() < 0.7:
            items[r.randrange(len(items))] = r.choice(pool)
        else:
            items[:] = r.choices(pool[:6], k=r.randint(0, 7))
    elif attribute.type == attribute.TENSOR:
        attribute.t.dims.append(r.choice(INTEGERS))
    else:
        attribute.i, attribute.f, attribute.s = map(r.choice, (INTEGERS, FLOATS, TEXTS))
    if r.random() < 0.1:
        attribute.type = r.randrange(10)


def _mutate(r, model, feeds):
    graph = r.choice([graph for graph in _graphs(model.graph) if graph.node])
    node, choice = r.choice(graph.node), r.randrange(12)
    if choice < 3 and feeds:
        name = r.choice(list(feeds))
        feeds[name] = _changed(r, feeds[name])
    elif choice < 6 and node.attribute:
        _change_attribute(r, r.choice(node.attribute))
    elif (
        choice < 7
        and onnx.defs.has(node.op_type, node.domain)
        and (known := onnx.defs.get_schema(node.op_type, node.domain).attributes)
    ):
        name = r.choice(sorted(known))
        _change_attribute(r, node.attribute.add(name=name, type=int(known[name].type)))
    elif choice < 8:
        names = r.choice([node.input, node.output])
        position = r.randint(0, len(names))
        others = [*node.input, *node.output, "", "unknown"]
        names[:] = [
            *names[:position],
            *r.choices(others, k=r.randint(0, 2)),
            *names[position + 1 :],
        ]
    elif choice < 9:
        node.domain, _, node.op_type = r.choice(sorted(OPERATORS)).rpartition("::")
    elif choice < 10:
        model.opset_import[0].version = r.choice([1, 7, 9, 11, 13, 18, 99])
    elif choice < 11 and node.input:
        # Another value of the graph, which may be of any type.
        names = [name for other in graph.node for name in (*other.input, *other.output)]
        node.input[r.randrange(len(node.input))] = r.choice(names)
    else:
        port = r.choice([*graph.input, *graph.output])
        inner = onnx.TypeProto.FromString(port.type.SerializeToString())
        port.type.CopyFrom(r.choice(_RETYPINGS)(inner))


def mutant(seed):
    """The bytes of a model, and its feeds."""
    r = random.Random(seed)
    (original, feeds), model = r.choice(r.choice(originals())), onnx.ModelProto()
    model.CopyFrom(original)
    feeds = dict(feeds)
    for _ in range(r.choice([1, 1, 2, 3])):
        _mutate(r, model, feeds)
    for port in model.graph.input:
        array = feeds[port.name]
        if not (isinstance(array, np.ndarray) and port.type.HasField("tensor_type")):
            continue
        if array.dtype.kind in "OU":
            port.type.tensor_type.elem_type = onnx.TensorProto.STRING
            is_storable = all(isinstance(element, str | bytes) for element in array.flat)
        else:
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            is_storable = True
        if is_storable and r.random() < 0.4:
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
            del feeds[port.name]
        port.type.tensor_type.ClearField("shape")
    encoded = bytearray(model.SerializeToString())
    for _ in range(r.choice([0] * 6 + [1, 4])):
        encoded[r.randrange(len(encoded))] = r.randrange(256)
    return bytes(encoded), feeds


def _child(seeds):
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    warnings.simplefilter("ignore")
    originals()
    for seed in seeds:
        print(seed, end=" ", flush=True)
        encoded, feeds = mutant(seed)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            tl.load(encoded, threads=1, debug=seed % 2 == 0).run(feeds)
            print("result", flush=True)
        except tl.errors.InternalError as error:
            print(ascii(error), flush=True)
        except tl.ThunklineError:
            print("refused", flush=True)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{error!a:.150} at {where.filename}:{where.lineno}", flush=True)


def outcomes(first, count):
    """By seed: "result", "refused", or what else happened."""
    found, end = {}, first + count
    while first < end:
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            "--child",
            f"--first={first}",
            f"--count={end - first}",
        ]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[1]
        )
        assert done.stdout, done.stderr
        for line in done.stdout.splitlines():
            seed, _, outcome = line.partition(" ")
            found[int(seed)] = outcome or f"the process ended with status {done.returncode}"
        first = max(found) + 1
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return _child(range(arguments.first, arguments.first + arguments.count))
    found = outcomes(arguments.first, arguments.count)
    faults = {seed: text for seed, text in found.items() if text not in ("result", "refused")}
    for seed, text in faults.items():
        print(f"seed {seed}: {text}")
    print(
        f"{len(faults)} faults in {len(found):,} models; {[*found.values()].count('result'):,} ran"
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
