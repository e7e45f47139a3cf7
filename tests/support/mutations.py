"""Damages small valid models. Each must then give a result or a `ThunklineError`, and nothing else.

They run in a child process with limits on memory and time. `make fuzz` runs this module.
"""

import argparse
import functools
import random
import resource
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import thunkline as tl
from support.conformance import cases
from thunkline.graph.onnx_import.operators.conversion import OPERATORS

SECONDS, BYTES = 60, 6 << 30
INTEGERS = [0, 1, -1, 2, -2, 3, 7, 65, 1000, -1000, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-30, 1e30, 1e6, float("nan"), float("inf")]
TEXTS = [b"", b"\xff", b'"); import os #', b"{0}", b"../x", b"SAME_UPPER", b"...,...->ab", b"max"]


@functools.cache
def originals():
    """The first small case of each operator, and some more of those with many."""
    found, seen = [], {}
    for name, case in sorted(cases().items()):
        given, operator = case.data_sets[0][0], case.model.graph.node[-1].op_type
        is_small = all(isinstance(x, np.ndarray | np.generic) and x.size < 600 for x in given)
        if is_small and operator in OPERATORS and "expanded" not in name:
            seen[operator] = seen.get(operator, 0) + 1
            found += [case] * (seen[operator] in (1, 4, 9, 16, 25))
    return found


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _graphs(attribute.g)


def _changed(r, array):
    array, choice = np.array(array), r.randrange(5)
    if choice == 0 or not array.size:
        return np.resize(array, [r.choice([0, 1, 2, 3, 5]) for _ in range(r.randint(0, 5))])
    if choice == 1:
        return array.astype(r.choice(["f4", "i8", "?", "u1", "f2"]))
    if choice == 2 and array.ndim:
        return np.delete(array, 0, r.randrange(array.ndim))
    value = np.array(r.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
    array.flat[r.randrange(array.size)] = value.astype(array.dtype)
    return array


def _change_attribute(r, attribute):
    if attribute.type == attribute.INTS and attribute.ints and r.random() < 0.7:
        attribute.ints[r.randrange(len(attribute.ints))] = r.choice(INTEGERS)
    elif attribute.type == attribute.INTS:
        attribute.ints[:] = r.choices(INTEGERS[:6], k=r.randint(0, 7))
    elif attribute.type == attribute.TENSOR:
        attribute.t.dims.append(r.choice(INTEGERS))
    else:
        attribute.i, attribute.f, attribute.s = map(r.choice, (INTEGERS, FLOATS, TEXTS))
    if r.random() < 0.1:
        attribute.type = r.randrange(10)


def _mutate(r, model, feeds):
    graph = r.choice([graph for graph in _graphs(model.graph) if graph.node])
    node, choice = r.choice(graph.node), r.randrange(10)
    if choice < 3 and feeds:
        name = r.choice(list(feeds))
        feeds[name] = _changed(r, feeds[name])
    elif choice < 6 and node.attribute:
        _change_attribute(r, r.choice(node.attribute))
    elif (
        choice < 7
        and onnx.defs.has(node.op_type)
        and (known := onnx.defs.get_schema(node.op_type).attributes)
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
        node.op_type = r.choice(sorted(OPERATORS))
    else:
        model.opset_import[0].version = r.choice([1, 7, 9, 11, 13, 18, 99])


def mutant(seed):
    """The bytes of a model, and its feeds."""
    r = random.Random(seed)
    case, model = r.choice(originals()), onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {port.name: x for port, x in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    for _ in range(r.choice([1, 1, 2, 3])):
        _mutate(r, model, feeds)
    for port in model.graph.input:
        array = np.asarray(feeds[port.name])
        if r.random() < 0.4:
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
            del feeds[port.name]
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        port.type.tensor_type.ClearField("shape")
    encoded = bytearray(model.SerializeToString())
    for _ in range(r.choice([0] * 6 + [1, 4])):
        encoded[r.randrange(len(encoded))] = r.randrange(256)
    return bytes(encoded), feeds


def _child(seeds):
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    warnings.simplefilter("ignore")
    originals()
    for seed in seeds:
        print(seed, end=" ", flush=True)
        encoded, feeds = mutant(seed)
        signal.alarm(SECONDS)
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
