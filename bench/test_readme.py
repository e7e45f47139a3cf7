"""The function with which the README opens."""

import re
import runpy
from pathlib import Path

from support import assert_same


def test_first_example(gate, tmp_path):
    """The README's first function, beside plain NumPy."""
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    (script := tmp_path / "example.py").write_text(
        re.search(r"```python\n(.*?)```", readme, re.S)[1]
    )
    found = runpy.run_path(script)
    ours, plain, u = found["diffuse"], found["diffuse"].__wrapped__, found["plate"]
    assert_same(ours(u.copy(), 2000), plain(u.copy(), 2000), 1e-9)
    gate.compare(lambda: ours(u.copy(), 2000), lambda: plain(u.copy(), 2000), at_most=1)
