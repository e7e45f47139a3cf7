"""Runs the Python samples of a page of the manual.

A `text` block right after a sample is what that sample prints. To write those blocks anew, run
`python -m support.samples PAGE...` in tests/.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from . import models, run_python

SAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
_END = "-- end of sample --"


def with_real_output(text, folder):
    """Runs a page's samples as one script in `folder`, and returns the page with their output."""
    # From a file, since `tl.jit` reads a function's source.
    script = "".join(f"{sample['code']}print({_END!r})\n" for sample in SAMPLE.finditer(text))
    (folder / "sample.py").write_text(script, "utf-8")
    shutil.copy(models.silero(), folder)
    printed = run_python("import runpy; runpy.run_path('sample.py', None, '__main__')", cwd=folder)
    assert printed.endswith(_END), "a sample has ended the script"
    outputs = iter(re.split(f"{_END}\n?", printed))

    def filled(sample):
        output = next(outputs)
        if sample["output"] is None:
            return sample[0]
        return f"```python\n{sample['code']}```\n\n```text\n{output}```\n"

    return SAMPLE.sub(filled, text)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            page.write_text(with_real_output(page.read_text("utf-8"), Path(folder)), "utf-8")
