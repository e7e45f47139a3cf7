"""The `thunkline` command."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .. import __version__
from ..errors import InputError, ThunklineError
from ..graph.shapes import describe
from .api import load
from .command_inputs import locate_model, make_feeds
from .executable import Executable

_Feeds = Mapping[str, np.ndarray]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        model = load(
            locate_model(arguments.model),
            device=arguments.device,
            threads=arguments.threads,
            optimize=arguments.optimize,
        )
        feeds = make_feeds(model.inputs, arguments.input, arguments.shape, arguments.seed)
        arguments.action(model, feeds, arguments)
    except ThunklineError as error:
        print(f"thunkline: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def _run(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    outputs = model.run(feeds)
    if arguments.output:
        _save(arguments.output, outputs)
    for name, array in outputs.items():
        print(f"{name}: {describe(array.dtype, array.shape)}")
        print(np.array2string(array, precision=5, threshold=64, max_line_width=100))


def _save(path: Path, outputs: _Feeds) -> None:
    # Not numpy.savez, which takes outputs named "file" or "allow_pickle" for its own arguments.
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def _bench(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    def timed() -> float:
        start = time.perf_counter()
        model.run(feeds)
        return time.perf_counter() - start

    for name, array in feeds.items():
        print(f"{name}: {describe(array.dtype, array.shape)}")
    print(f"first call  {_duration(timed())}, with compiling")
    deadline, times = time.perf_counter() + arguments.seconds, [timed()]
    while time.perf_counter() < deadline:
        times.append(timed())
    print(f"median      {_duration(statistics.median(times))} over {len(times):,} calls")
    print(f"fastest     {_duration(min(times))}")
    print(f"99% within  {_duration(float(np.quantile(times, 0.99)))}")


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def _explain(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    report = model.explain(**feeds)
    print(report)
    for title, split in (("before", False), ("after", True)) if arguments.execute_graph else ():
        print(
            f"\nexecute graph {title} SplitMixedLaunchMemory:\n{report.execute_graph(split=split)}"
        )


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("model", metavar="MODEL", help="an ONNX file, or hf://owner/repo/file")
    common.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]SOURCE",
        help="an .npz file of inputs by name, an .npy file, or a value such as 16000 or [1,2]",
    )
    common.add_argument(
        "-s",
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]SIZES",
        help="the shape of a random input, such as 1x128; without a name, of each one it fits",
    )
    common.add_argument("--seed", type=int, default=0, help="of the random inputs (default: 0)")
    common.add_argument("--device", help="cpu, cuda or cuda:N (default: cpu)")
    common.add_argument("--threads", type=int, help="default: the cores available")
    common.add_argument(
        "--no-optimize", dest="optimize", action="store_false", help="skip optional rewrites"
    )

    parser = argparse.ArgumentParser(
        "thunkline", description="Runs ONNX models as one native call."
    )
    parser.add_argument("--version", action="version", version=f"thunkline {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[common], help="run a model and print its outputs")
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the outputs as .npz")
    run.set_defaults(action=_run)
    bench = commands.add_parser("bench", parents=[common], help="time a model")
    bench.add_argument(
        "--seconds", type=float, default=2.0, help="how long to measure (default: 2)"
    )
    bench.set_defaults(action=_bench)
    explain = commands.add_parser(
        "explain", parents=[common], help="print tasks, fusions and arena size"
    )
    explain.add_argument(
        "--execute-graph", action="store_true", help="show it before and after the split"
    )
    explain.set_defaults(action=_explain)
    return parser
