"""What a spec means. Every node knows its place in the spec, and none knows of hardware or holds text to print.

    family   = axis* dtype* kernel* operator* schedule* variant*
    kernel   = param* tasks:walk* limit* window* slide? loop:walk* carry* store*, with each value's stage and name
    value    = op value*, where `ops.py` has every op
    operator = param* step* term, and for its backward: cotangents step* gradients
    step     = a call of a kernel, or a new name for a tensor, each under the tests that must hold

A value's axes are its *lanes*: the axes along which a program holds a range of elements. An axis that a task or the
loop walks one element at a time is no lane; it only selects where tensors are read and written.
"""

# ruff: noqa: F403

from ..dtypes import *
from .axes import *
from .kernels import *
from .operators import *
from .params import *
from .schedules import *
from .values import *
