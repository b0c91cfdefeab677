"""What a spec means. Every node knows its place in the spec, and none holds Triton. Operators' tests are Python.

    family   = axis* dtype* kernel* operator* schedule* variant*
    kernel   = param* tasks:walk* window* slide? loop:walk* stage* carry* store*
    value    = constant | extent | length | position | first | last | scalar | tensor | carry | within(index)
             | gather(within) | visited | fetch | switch(a, b) | rename(x) | rounded(x) | dot(a, b)
             | sum(x) | max(x) | min(x) | unfold(tensor) | fold(x) | <scan>(x) | <elementwise>(value*)
    operator = param* call* results, and for its backward: cotangents call* gradients

A value's axes are its *lanes*: the axes along which a program holds a range of elements. An axis that a task or the
loop walks one element at a time is no lane; it only selects where tensors are read and written.
"""

# ruff: noqa: F403

from .kernels import *
from .operators import *
from .params import *
from .schedules import *
from .values import *
