"""`cubeloom.evaluate`: a spec's operators in float64 torch, straight from its graph.

It takes every axis that is walked in blocks as one block, and knows nothing of schedules or of the generated code.
"""

from .family import Evaluated, evaluate
from .watching import Intermediate

__all__ = ["Evaluated", "Intermediate", "evaluate"]
