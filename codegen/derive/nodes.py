"""The operations that exist only while kernels are derived."""

from ..graph.ops import Form, Op

WEIGHT = Op("weight", Form.ELEMENTWISE)  # exp(x - greatest), and 0 where both are -inf
VIEW = Op("view", Form.ACCESS)  # a tensor in memory, under `renaming` or as its `part`
ROWS = Op("rows", Form.ACCESS)  # of a tensor in memory, at an index along `axis`
SCATTER = Op("scatter", Form.ACCESS)  # the transpose of that: it adds up along `over`
RESULT = Op("result", Form.ELEMENTWISE)  # its operand, as the tensor `param`
