"""The types of what traced NumPy functions take: NumPy's own, or stand-ins for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from ...base.members import Holder
from ..symbolic import Sym

#: An array or a number, a stand-in for one, a symbolic size, or a nested sequence of those.
ArrayLike: TypeAlias = "npt.ArrayLike | Holder | Sym | Sequence[ArrayLike]"
#: One integer, such as a count or an axis, whose value may come only at run time.
IntLike: TypeAlias = "int | np.integer | Holder | Sym"
#: One size or several.
ShapeLike: TypeAlias = "IntLike | Sequence[IntLike] | np.ndarray"
#: One axis or several. None usually means all.
AxesLike: TypeAlias = "ShapeLike | None"
DTypeLike: TypeAlias = "npt.DTypeLike | None"
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
