"""All that converted code calls. `rewriting.py` says where."""

from ...errors import ThunklineError
from .access import Attributes, Items, enter, unpack, updating, use
from .calling import Text, call
from .conditionals import (
    all_of,
    and_,
    any_of,
    chain,
    choose,
    if_statement,
    is_,
    is_in,
    is_not,
    not_,
    not_in,
    or_,
    raised,
)
from .iteration import for_statement, steps, while_statement
from .variables import read
