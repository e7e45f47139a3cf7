"""An explanation as a web page, which has no scripts and loads nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from ...base.messages import UnknownNumber
from ...graph.passes.log import PassReport
from .listing import Listing
from .rows import CopyReport, Operand, TaskReport

_WIDTH, _MARGIN, _ARENA_HEIGHT, _LANE_HEIGHT = 1000, 120, 220, 22
_HUES = 211, 27, 152, 350, 265, 48, 187, 320

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; --rule: #8884; --faint: #888 }}
body {{ font: 14px/1.45 system-ui, sans-serif; max-width: 80em; margin: auto; padding: 1.5em }}
h1 {{ font-size: 1.4em; margin: 0; overflow-wrap: anywhere }}
h2 {{ font-size: 1.05em; margin: 1.3em 0 .3em }}
p {{ margin: .2em 0 }}
small {{ color: var(--faint); font-weight: normal }}
svg {{ width: 100%; display: block }}
text {{ font-size: 12px; fill: currentColor }}
rect {{ stroke: Canvas; stroke-width: .5 }}
a:hover rect {{ stroke: CanvasText; stroke-width: 1.5 }}
.back {{ fill: #8882; stroke: none }}
table {{ border-collapse: collapse; width: 100% }}
tr {{ border-top: 1px solid var(--rule) }}
th, td {{ text-align: left; vertical-align: top; padding: .25em .6em }}
td {{ overflow-wrap: anywhere }}
td:first-child, td:last-child {{ white-space: nowrap }}
tr:target {{ background: #fc04 }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


@dataclass
class _Life:
    """A buffer's lifetime, as the positions of the first and the last task that use it."""

    operand: Operand
    maker: TaskReport
    first: int
    last: int


def as_page(
    name: str,
    ports: Mapping[str, Mapping[str, str]],
    listings: Sequence[Listing],
    tasks: Sequence[TaskReport],
    copies: Sequence[CopyReport],
    passes: Sequence[PassReport],
) -> str:
    heading = [
        f"<p><small>{role}</small> "
        + escape(", ".join(f"{n}: {t}" for n, t in given.items()))
        + "</p>"
        for role, given in ports.items()
    ]
    chart = _Chart(tasks)
    source = (f"<pre>{escape(repr(listing))}</pre>" for listing in listings)
    parts = [
        *heading,
        *source,
        *chart.arenas(),
        *chart.lanes(),
        *_tasks(tasks),
        *_copies(copies),
        *_passes(passes),
    ]
    return _PAGE.format(title=escape(name), body="\n".join(parts))


def as_frame(page: str) -> str:
    """Returns `page` in an iframe, so that its styles leave a notebook's alone."""
    style = "width: 100%; height: 640px; border: 0"
    return f'<iframe sandbox style="{style}" srcdoc="{escape(page)}"></iframe>'


class _Chart:
    """The SVG charts of a page. Each task is one column, and tasks of one op share a colour."""

    def __init__(self, tasks: Sequence[TaskReport]) -> None:
        self._tasks, self._step = tasks, _WIDTH / max(len(tasks), 1)
        ops = dict.fromkeys(task.name for task in tasks)
        self._hues = {name: _HUES[number % len(_HUES)] for number, name in enumerate(ops)}

    def arenas(self) -> Iterator[str]:
        arenas: defaultdict[str, dict[object, _Life]] = defaultdict(dict)
        for position, task in enumerate(self._tasks):
            for x in (x for x in (*task.writes, *task.reads) if x.size):
                life = _Life(x, task, position, position)
                arenas[x.arena].setdefault((task.section, x.buffer), life).last = position
        for name, lives in arenas.items():
            size = max(life.operand.offset + life.operand.size for life in lives.values())
            yield f"<h2>Arena on {name} <small>{size:,} bytes, over time</small></h2>"
            shapes = [
                self._back(0, _ARENA_HEIGHT),
                _label(f"{size:,}", 12),
                _label("0", _ARENA_HEIGHT),
            ]
            for life in lives.values():
                x, scale = life.operand, _ARENA_HEIGHT / size
                top, height = _ARENA_HEIGHT - (x.offset + x.size) * scale, max(x.size * scale, 1)
                note = f"{x.type}\n{x.size:,} bytes at {x.offset:,}"
                shapes.append(self._box(life.maker, life.first, life.last, top, height, note))
            yield _svg(shapes, _ARENA_HEIGHT)

    def lanes(self) -> Iterator[str]:
        tops = {
            name: i * _LANE_HEIGHT for i, name in enumerate(sorted({t.stream for t in self._tasks}))
        }
        shapes, height = [], _LANE_HEIGHT - 4
        for name, top in tops.items():
            shapes += [self._back(top, height), _label(name, top + 13)]
        for position, task in enumerate(self._tasks):
            shapes.append(
                self._box(task, position, position, tops[task.stream], height, task.stream)
            )
        yield "<h2>Streams <small>in the order of submission</small></h2>"
        yield _svg(shapes, len(tops) * _LANE_HEIGHT)

    @staticmethod
    def _back(top: float, height: float) -> str:
        return f'<rect class="back" x="{_MARGIN}" y="{top}" width="{_WIDTH}" height="{height}"/>'

    def _box(
        self, task: TaskReport, first: int, last: int, top: float, height: float, note: str
    ) -> str:
        left, width = _MARGIN + first * self._step, (last + 1 - first) * self._step
        tip = escape(f"{task.number} {task.name}\n{task.place}\n{note}")
        return (
            f'<a href="#task{task.number}"><rect x="{left:.2f}" y="{top:.2f}" width="{width:.2f}" '
            f'height="{height:.2f}" fill="hsl({self._hues[task.name]} 62% 56%)">'
            f"<title>{tip}</title></rect></a>"
        )


def _label(text: str, y: float) -> str:
    return f'<text x="{_MARGIN - 8}" y="{y}" text-anchor="end">{escape(text)}</text>'


def _svg(shapes: Iterable[str], height: float) -> str:
    return f'<svg role="img" viewBox="0 0 {_MARGIN + _WIDTH} {height + 2}">{"".join(shapes)}</svg>'


def _head(*titles: str) -> str:
    return "<table><tr>" + "".join(f"<th>{title}</th>" for title in titles) + "</tr>"


def _cell(text: object, note: str = "") -> str:
    return f"<td>{escape(str(text))}<br><small>{escape(note)}</small></td>"


def _operands(operands: Sequence[Operand]) -> str:
    varying = [x for x in operands if x.location != "constant"]
    lines = [f"{escape(x.type)} <small>{escape(x.location)}</small>" for x in varying]
    if constants := [x.type for x in operands if x.location == "constant"]:
        lines.append(f"<small>constant {escape(', '.join(constants))}</small>")
    return f"<td>{'<br>'.join(lines)}</td>"


def _tasks(tasks: Sequence[TaskReport]) -> Iterator[str]:
    yield f"<h2>Tasks <small>{len(tasks)}</small></h2>"
    yield _head("", "Task", "Reads", "Writes", "Stream")
    for task in tasks:
        section = f"section {task.section}" if tasks[-1].section else ""
        cells = _cell(task.number, section) + _cell(task.name, task.place)
        cells += _operands(task.reads) + _operands(task.writes)
        cells += _cell(task.stream, f"blocks: {task.blocks}")
        yield f'<tr id="task{task.number}">{cells}</tr>'
    yield "</table>"


def _passes(passes: Sequence[PassReport]) -> Iterator[str]:
    if passes:
        total = sum(each.seconds for each in passes)
        yield f"<h2>Passes <small>{total * 1e3:,.1f} ms</small></h2>"
        yield _head("Milliseconds", "Pass", "Changed the graph")
        for each in passes:
            texts = (
                f"{each.seconds * 1e3:,.2f}",
                each.name,
                f"in {each.changes} of {each.runs} runs",
            )
            yield f"<tr>{''.join(map(_cell, texts))}</tr>"
        yield "</table>"


def _copies(copies: Sequence[CopyReport]) -> Iterator[str]:
    if copies:
        total = sum(copy.bytes for copy in copies if not isinstance(copy.bytes, UnknownNumber))
        yield f"<h2>Copies <small>{total:,} bytes</small></h2>"
        yield _head("Bytes", "Reason", "Flow")
        for copy in copies:
            cells = _cell(f"{copy.bytes:,}"), _cell(copy.reason, copy.place), _cell(copy.flow)
            yield f"<tr>{''.join(cells)}</tr>"
        yield "</table>"
