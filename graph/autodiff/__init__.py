"""Automatic differentiation of the nodes that a trace has just recorded.

| Module | Holds |
|---|---|
| `transforms.py`, `structures.py` | `grad` and its relatives, over structures |
| `rules.py` | How an op's derivative is declared and found |
| `elementwise.py`, `linear.py`, `reductions.py`, `linalg.py` | The rules |
| `activity.py` | Which values lie between the arguments and the results |
| `forward.py`, `reverse.py` | The two modes |
| `cotangents.py` | Sums of cotangents, which a read of one element changes in one element |
| `memory.py`, `tapes.py`, `checkpoints.py` | How a backward trip gets its forward trip's values |
| `bodies.py` | Copies of branches and loops, and more state for them |
| `cleanup.py` | Removes what the finished trace does not need |

May import: graph, ops, builders, passes, tracing, numpy_api, lists, libraries, conversion.
"""

from . import elementwise, linalg, linear, reductions

__all__ = ["elementwise", "linalg", "linear", "reductions"]
