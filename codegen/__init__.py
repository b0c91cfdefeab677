"""The generator. Data flows one way: `parse`, `schedule`, `lower`, `passes`, `emit`. See docs/architecture.md."""

import sys

# The passes recurse over a kernel's operations, of which there may be 400, with a dozen calls for each.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))
