"""The functions that converted code calls. `syntax/rewriting.py` says where.

This module is also the recorder's `Hooks`, through which the lower modules reach the upper ones.
"""

from .access import (
    Attributes,
    Items,
    StatementContext,
    defined,
    enter,
    imported,
    trying,
    unpack,
    unrolled,
    unsupported,
    updated,
    updating,
    use,
)
from .calling import call, call_from_library
from .comprehensions import Producer, call_method, listed
from .conditionals import (
    all_of,
    and_,
    any_of,
    chain,
    choose,
    compare,
    if_statement,
    is_,
    is_in,
    is_not,
    not_,
    not_in,
    or_,
    raised,
)
from .importing import stand_in_for
from .iteration import consumed, for_statement, steps, while_statement
from .random_methods import draw
from .variables import bound, read
