"""The Tile IR: one kernel as a program over tiles. It knows nothing of specs, and holds no text to print.

    function   = parameter* statement*
    statement  = symbol* := expression*  |  symbol* := function(symbol*)  |  return  |  helper(expression*)
               | store  |  atomic add  |  loop  |  branch  |  stage  |  together  |  run  |  wait  |  signal
               | barrier  |  comment
    expression = symbol  |  constant  |  op(expression*), where `ops.py` has every op

An expression's type has its dtype, its rank, whether it is a pointer, and whether it is known at compile time.
A symbol is one variable, whatever its name. One that is first assigned under a compile-time branch outlives it.
"""

# ruff: noqa: F403

from .expressions import *
from .statements import *
