"""The `thunkline` command."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import statistics
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ... import __version__
from ...base.block_sizes import BLOCK_SIZES
from ...base.dtypes import for_npy
from ...base.messages import describe
from ...errors import InputError, ThunklineError
from ..api.executable import Executable
from ..loading import load
from ..models.sources import locate_model
from ..native import cache
from ..native.cores import available_cores
from . import comparing, timing
from .inputs import make_feeds
from .outputs import as_arrays

_Feeds = Mapping[str, Any]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe has a code page, which may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.start(arguments)
    except ThunklineError as error:
        print(f"thunkline: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def _with_model(arguments: argparse.Namespace) -> None:
    arguments.model = locate_model(arguments.model)
    for flag in "output", "html", "dot":
        with contextlib.suppress(OSError):
            if (path := getattr(arguments, flag, None)) and path.samefile(arguments.model):
                raise InputError(f"--{flag} {path}: that would overwrite the model")
    names = "device", "threads", "optimize", "block_size"
    options = {name: getattr(arguments, name) for name in names}
    model = load(arguments.model, **options)
    if arguments.action is _compile and not (arguments.input or arguments.shape):
        _compile(model, {}, arguments)
        return
    feeds = make_feeds(model.inputs, arguments.input, arguments.shape, arguments.seed)
    arguments.action(model, feeds, arguments)


def _compile(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    model.compile(**feeds)
    _show_cache()


def _cache(arguments: argparse.Namespace) -> None:
    if arguments.clear:
        with _writing(cache.cache_folder()):
            cache.prune(0)
    _show_cache()


def _show_cache() -> None:
    with _writing(folder := cache.cache_folder()):
        sizes = [status.st_size for status in cache.entries().values()]
    print(
        f"{folder}\n{len(sizes):,} entries, {sum(sizes):,} of at most {cache.most_bytes():,} bytes"
    )


def _run(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    outputs = model.run(feeds)
    if arguments.output:
        _save(arguments.output, as_arrays(outputs))
    for output, value in outputs.items():
        if not (arrays := as_arrays({output: value})):
            print(f"{output}: empty")
        for name, array in arrays.items():
            print(_heading(name, array))
            print(np.array2string(array, precision=5, threshold=64, max_line_width=100))


def _heading(name: str, array: np.ndarray) -> str:
    return f"{name}: {describe('string' if array.dtype.kind == 'U' else array.dtype, array.shape)}"


def _save(path: Path, outputs: _Feeds) -> None:
    # Not numpy.savez, which takes outputs named "file" or "allow_pickle" for its own arguments.
    with _writing(path), zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, for_npy(array))


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def _write(path: Path, text: str) -> None:
    with _writing(path):
        path.write_text(text, encoding="utf-8", errors="replace")


def _bench(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    call, threads = functools.partial(model.run, feeds), arguments.threads or available_cores()
    make_peer = functools.partial(comparing.Peer, arguments.model, threads, arguments.device)
    peer = make_peer() if arguments.compare else None
    for name, array in as_arrays(feeds).items():
        print(_heading(name, array))
    print(f"first call  {timing.duration(*timing.times_of(call, 0))}, with compiling")
    if peer is None:
        print(timing.summary(timing.times_of(call, arguments.seconds)))
        return
    ours, theirs = timing.times_in_turns(
        [call, functools.partial(peer.run, feeds)], arguments.seconds
    )
    print(f"{timing.summary(ours)}\n\n{peer.name}\n{timing.summary(theirs)}\n")
    print(f"time ratio  {statistics.median(ours) / statistics.median(theirs):.2f}")
    differing = comparing.check(
        call(),
        lambda: peer.run(feeds),
        lambda: make_peer(optimize=False).run(feeds),
        comparing.rounds_activations(arguments.model),
    )
    if differing:
        raise ThunklineError(f"outputs {differing} differ from those of {peer.name}")


def _profile(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    model.profile(**feeds)  # The first call starts the workers, and finds memory and caches cold.
    report = model.profile(**feeds)
    print(report)
    if arguments.output:
        report.save(arguments.output)


def _explain(model: Executable, feeds: _Feeds, arguments: argparse.Namespace) -> None:
    report = model.explain(**feeds)
    print(f"{report}\n\n{model.memory(**feeds)}")
    if arguments.passes:
        print(f"\n{'ms':>9}{'runs':>6}{'changes':>9}  pass")
        for each in report.passes:
            print(f"{each.seconds * 1e3:9.2f}{each.runs:6}{each.changes:9}  {each.name}")
    if arguments.html:
        _write(arguments.html, report.html())
    if arguments.dot:
        _write(arguments.dot, model.dot(**feeds, after=arguments.after))
    for title, split in (("before", False), ("after", True)) if arguments.execute_graph else ():
        print(
            f"\nexecute graph {title} SplitMixedLaunchMemory:\n{report.execute_graph(split=split)}"
        )


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.set_defaults(start=_with_model)
    common.add_argument("model", metavar="MODEL", help="an ONNX file, or hf://owner/repo/file")
    common.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]SOURCE",
        help="an .npz, .npy, .pb or .json file, or JSON such as 16000 or [1,2]",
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
    common.add_argument(
        "--block-size",
        type=int,
        choices=BLOCK_SIZES,
        help="of a model that ONNX Runtime saved in blocks: 8 on x86 without AVX-512, else 16",
    )

    parser = argparse.ArgumentParser(
        "thunkline", description="Runs ONNX models as one native call."
    )
    parser.add_argument("--version", action="version", version=f"thunkline {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", parents=[common], help="run a model and print its outputs")
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the outputs as .npz")
    run.set_defaults(action=_run)
    ahead = commands.add_parser(
        "compile", parents=[common], help="fill the cache for a model, and run nothing"
    )
    ahead.set_defaults(action=_compile)
    bench = commands.add_parser("bench", parents=[common], help="time a model")
    bench.add_argument(
        "--seconds", type=float, default=2.0, help="how long to measure (default: 2)"
    )
    bench.add_argument(
        "--compare", action="store_true", help="check outputs and time against ONNX Runtime"
    )
    bench.set_defaults(action=_bench)
    profile = commands.add_parser("profile", parents=[common], help="time each task of a call")
    profile.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="save a trace that Perfetto opens"
    )
    profile.set_defaults(action=_profile)
    explain = commands.add_parser(
        "explain", parents=[common], help="print tasks, fusions and arena size"
    )
    explain.add_argument(
        "--execute-graph", action="store_true", help="show it before and after the split"
    )
    explain.add_argument("--passes", action="store_true", help="show each one's time and effect")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write it as a web page")
    explain.add_argument("--dot", type=Path, metavar="FILE", help="write the graph for Graphviz")
    explain.add_argument("--after", metavar="PASS", help="with --dot (default: the last pass)")
    explain.set_defaults(action=_explain)
    kernels = commands.add_parser("cache", help="show the cache, or clear it")
    kernels.add_argument("--clear", action="store_true", help="remove every entry")
    kernels.set_defaults(start=_cache)
    return parser
