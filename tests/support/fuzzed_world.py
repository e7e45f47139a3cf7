"""What lies around a random program: globals, objects and effects, and statements that use them."""

import functools
import re

from . import defined

SOURCE = """
import argparse, collections, copy, dataclasses, fractions, io, itertools, math, queue, random, threading

LOG, HISTORY, COUNT, LAST, TOTAL, SCALE = [], [], 0, None, 0.0, 2.0
TABLE = np.array([3.0, -1.0, 4.0, 1.0, -5.0, 2.0, 6.0, 0.0])
W, STATE = np.array([1.0, -2.0, 0.0]), np.zeros(4)
CONFIG = {"gain": 2.0, "mode": "add", "rates": [1.0, 0.5]}
SCHEDULE, RNG = itertools.count(1), np.random.default_rng(0)
SERIES, DICE = [float(y % 5) for y in range(12)], random.Random(0)
GRID = [[float(y), 1.0, -y] for y in range(10)]
FILE, LOCK, ALARMS = io.StringIO("1 2 3"), threading.Lock(), queue.SimpleQueue()

class Output:
    def write(self, text):
        LOG.append(text)

    def flush(self):
        pass

class Context:
    def __enter__(self):
        LOG.append("enter")
        return 2

    def __exit__(self, kind, *rest):
        LOG.append("exit" if kind is None else "error")

class Percent(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) / 4

class Doubling(list):
    def __iter__(self):
        return (2 * item for item in super().__iter__())

@dataclasses.dataclass
class Point:
    x: float
    y: float = 1.0

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

class Base:
    def forward(self, x):
        return self.act(x) + self.w[0]

class Layer(Base):
    def __init__(self):
        self.w, self.steps, self._rate = np.array([1.0, 2.0, -1.0]), 0, 0.5
        self.head = self.w[:2]

    @property
    def rate(self):
        return self._rate * 2

    @rate.setter
    def rate(self, value):
        self._rate = min(value, 4)

    def act(self, x):
        return x * 2

    def forward(self, x):
        self.steps += 1
        return super().forward(x)

    def report(self, x):
        print("steps", self.steps, file=OUT)
        return abs(x * 2 - 1) + 1

OUT, CONTEXT, Pair = Output(), Context(), collections.namedtuple("Pair", "first second")

def helper(x, limit):
    if x.sum() > limit:
        return x
    return x - 1

def bump(x):
    x += 1

def checked(x):
    if x > 2:
        raise ValueError(x)
    return x

def halves(x):
    for _ in range(3):
        LOG.append("next")
        x = x * 0.5 + 1
        yield x

def counter():
    calls = 0
    def tick():
        nonlocal calls
        calls += 1
        return calls
    return tick

tick, model = counter(), Layer()
things = argparse.Namespace(
    percent=Percent(a=2.0), doubling=Doubling([1.0, 2.0]), recent=collections.deque([1.0], 3),
    groups=collections.defaultdict(list), ordered=collections.OrderedDict(a=1.0, b=2.0),
    masked=np.ma.array([1.0, 9.0], mask=[0, 1]), third=fractions.Fraction(1, 3),
)
"""

#: Templates of statements, by the kind of fault that they may show. A guillemet ends a line: after
#: "»" the next is indented, and after "«" it is not.
KINDS = {
    "effects": """
        print({s}, {i}, file=OUT); print("step", file=OUT); print(f"{ {s}:.1f}", file=OUT); ALARMS.put({i})
        {x} = model.report({a}); LOG.append(str({a}.max()))
        for {x} in range(n + 3):» {A} += 1» if {A}.max() > {s}: print({i}, file=OUT)» {A} -= 2
    """,
    "untaken branches": """
        if {c}: np.savetxt(OUT, {u}); if {a}.sum() > 900: np.savetxt(OUT, {u})
        {w} = 0« while len(LOG) < 900 and {a}.size > 900:» np.savetxt(OUT, {u})
    """,
    "counters": """
        COUNT += 1; {x} = tick(); TOTAL = TOTAL + {s}; LAST = {e}; {x} = COUNT; CONFIG["gain"] = {s}
    """,
    "escapes": """
        HISTORY.append({s}); HISTORY.append({a}); HISTORY.extend([{i}, {s}]); model.last = {e}; {x} = len(HISTORY)
        for {x} in {u}:» if {c}: HISTORY.append({s})
    """,
    "contexts": """
        with CONTEXT:» {A} += 1» {x} = {a} * 2; with CONTEXT as {x}:» {A}[{i}] = {s}
        with LOCK:» LOG.append(LOCK.locked())» {x} = {a} + {s}
    """,
    "errors": """
        try:» {x} = {u}[{i}]« except IndexError:» {x} = -1; try:» {A} += {a}« except ValueError:» LOG.append("shapes")
        try:» np.linalg.cholesky(np.eye(2) * {s})» {x} = 1« except np.linalg.LinAlgError:» {x} = 0
        try:» {A} += 1» {u}[np.array([0, {i}])]» {A} *= 2« except IndexError:» COUNT += 1« finally:» LOG.append("end")
        try:» for {x} in {u}: {A}[0] += checked({s})« except ValueError as error:» LAST = error.args
        try:» with np.errstate(divide="raise"): {x} = 0 * (1 / {a})« except FloatingPointError:» {x} = -1.0
        try:» {x} = 2 ** np.array([1, {i} % 3 - 1])« except ValueError:» {x} = 0; {x} = checked({s}); assert {c}, "failed"
        try:» {x} = 4 // float({s})« except ZeroDivisionError:» {x} = None
    """,
    "captured arrays": """
        {x} = W * {s}; {x} = {a} + W[0]; {x} = model.w - {s}; W[{j}] += 1; STATE[1:] += {s}; {x} = W[:2]
        model.head += 1; model.w *= -1; {x} = model.w.sum() + model.head[0]; W[:] = W[::-1] + {s}
    """,
    "the outside": """
        FILE.seek(0)« {x} = np.loadtxt(FILE); {x} = next(SCHEDULE); {x} = {a} + RNG.integers(3); RNG.shuffle({U})
        {x} = {a} * SCALE; {x} = {s} * CONFIG["gain"] * CONFIG["rates"][{j}]; {x} = {a} + 1 if CONFIG["mode"] == "add" else {a}
    """,
    "methods": """
        {x} = model.forward({a}); {x} = model.act({s}); model.rate = {s}; {x} = {a} * model.rate; model.steps += {i}
        {x} = (Point({s}) + Point({s}, {s})).x; {x} = Pair({a}, {s})._replace(second={i}).second; {x} = Layer().forward({a})
    """,
    "keys": """
        {x} = max(range(len(v)), key=lambda i: v[i]); {x} = min(range({i} % 3 + 1), key=lambda i: -i)
        {x} = sorted([{s}, {s}, {s}])[0]; {x} = min({u}, key=abs); {x} = max([], default={s})
    """,
    "subclasses": """
        {x} = things.percent["a"] * {a}; {x} = sum(things.doubling) + {s}; {x} = (things.masked * {s}).sum()
        {x} = float(things.third * 3 * {i})
    """,
    "containers": """
        things.recent.append({s}); {x} = things.recent[-1]; things.groups[int({s} > 0)].append({i})
        things.ordered.move_to_end("a"); things.ordered["c"] = {s}; {x} = list(things.ordered.values())[0]
        {x} = [{s}, {s}]« if {c}: {l}[1] = -1.0; {x} = len({ {i}, {i} }); box.pop("new", None)
    """,
    "generators": """
        {x} = sum(y * y for y in {u} if y > 0); for {x} in halves({a}):» if {c}: break; {x} = next(halves({s}))
        {x} = np.array([y + {s} for y in {u}]); {x} = any(tick() > y for y in {u})
        match {i}:» case 0: {x} = {a} * 2» case 1 | 2 if {c}: {A} += 1» case _: {x} = {s}
        {x} = (lambda y, z={s}: y * z + k)({a})
    """,
    "lists": """
        {x} = []« for y in {u}:» {L}.append(y * {s}); {x} = [y + {s} for y in {u} if y > {s}]; {x} = [{a} * y for y in range(n)]
        {x} = [{s}]« for y in range(n + 9):» if {c}: {L}.append({e}); {x} = [{s}] * n; {x} = [{a}] * n; {x} = {u}.tolist()
        for y in range(n):» {A} = {A} + 1» {L}.append({A}); for y in {u}: {L}[{j}] = {s}; {x} = {l}[{j}]; {x} = {l}[{i}:]
        {x} = np.array({l}); {x} = np.concatenate({l}); {x} = sum({l}); {x} = len({l}); {x} = {s} in {l}; {x} = {l} + {l}
        for y in {l}: {S} += np.sum(y); for y in {u}:» if {L} and {c}: {x} = {L}.pop(); {L} += [{s}]; {l}.reverse(); {l}.clear(); {x} = list({l})
        {x} = sorted({l}, key=lambda y: -np.sum(y)); {l}.sort(); {x} = max({l}, key=np.sum); {x} = {l} == {l}; {x} = SERIES
        {x} = [y[{j}:] for y in {m}]; {x} = [(y, {i}) for y in {u}]; for y in {l}: y *= 2; {x} = SERIES[{i}]; SERIES[{i}] += 1
    """,
    "tables": """
        grid = [[0] * (n + 1) for _ in range(n + 2)]; grid = [[y * w for w in {u}] for y in {u}]; grid = [[1, 2.0], [{s}, {i}]]; grid = GRID
        grid = [[{s}] * 9 for _ in range(2)]; grid = [[0.5] * (n + 1)] * 2; grid = []« for y in {u}: grid.append([y] * n); grid = {m}.tolist()
        for y in {u}: grid[int(y) % 2][{j}] += y; for y in range(n):» grid[y % 2][-1] = {s}; {x} = grid[{j}]; {x} = grid; {x} = grid[{j}][{j}]
        for y in grid: {S} += sum(y); {x} = np.array(grid); {x} = grid[{j}][1:] + grid[0]; {x} = len(grid[{j}]); grid[{j}] = [1.0] * n; {x} = [{s}] * (n + 1)« grid.append({L}[:])
        for y in range(n): GRID[y][y % 2] += GRID[y - 1][0]; {x} = GRID[0]; {x} = [max(y) for y in GRID]; {l}[{j}] = {s}; {x} = grid[0] is {l}
        {x} = [0, 0.5]« for y in {u}:» if y > {s}: {L} = [y, {i}]; {x} = {s} in grid[{j}]; grid[{j}].sort(); {x} = grid == grid; GRID[0].append(1.0)
    """,
    "draws": """
        {x} = RNG.integers(n + 1, size={i} % 3) * 1.0; {x} = RNG.choice({u}); {x} = RNG.random() < 0.5; {x} = RNG.permutation({a})
        {x} = DICE.randint(-2, {i}); {x} = DICE.choice({l}); DICE.shuffle({l}); {x} = round(DICE.gauss(0, 2)); {x} = DICE.sample({l}, 1)
        for y in range(n + 9):» {U}[RNG.integers({i} + 2)] += 1; while DICE.random() < 0.6: {S} += 1
    """,
    "scalars": """
        {x} = {s} if {c} else {i}; {x} = np.inf« for y in {u}: {S} = min({S}, y); {x} = type({s}).__name__ == "float"
        {x} = np.float64({a})« {A}[0] = 9; {x} = np.uint8(200) if {c} else 100; {x} = np.searchsorted(np.arange(1, 3, abs(h) / 5 + 0.1), 2, "right")
        {x} = 2**53 + {i} == 2.0**53; {x} = np.zeros(2, np.int8)« {A}[0] = {s} * 40
    """,
}


@functools.cache
def _code():
    """It has source, as in a notebook."""
    filename = defined(SOURCE)["helper"].__code__.co_filename
    return compile(SOURCE, filename, "exec")


class World:
    def __init__(self):
        self.names = defined("")
        exec(_code(), self.names)
        self.arguments = [self.names["model"], self.names["things"]]

    def change(self, call):
        """What a caller may do between calls."""
        names = self.names
        names["W"] *= -1
        names["model"].w += 1
        names["SERIES"].append(1.0)
        names["CONFIG"]["rates"][0] += 1
        names["FILE"] = type(names["FILE"])(f"{call} 5")
        if call:
            names["CONFIG"]["mode"], names["Layer"].act = "keep", lambda self, x: x - 1
        else:
            names["SCALE"], names["W"] = 3.0, names["W"] + 1

    def state(self):
        names, things = self.names, self.names["things"]
        # A sum's order decides the sign of a zero.
        log = re.sub(r"-(0\.0*)(?![0-9])", r"\1", "|".join(map(str, names["LOG"])))
        return {
            "log": log,
            **{name: names[name] for name in ("HISTORY", "COUNT", "LAST", "TOTAL", "W", "STATE")},
            "series": [names["SERIES"], names["GRID"], names["DICE"].random()],
            "config": names["CONFIG"],
            "model": vars(names["model"]),
            "things": [list(things.recent), dict(things.groups), dict(things.ordered)],
            "positions": [names["tick"](), next(names["SCHEDULE"]), names["RNG"].random()],
            "alarms": [names["ALARMS"].get() for _ in range(names["ALARMS"].qsize())],
        }
