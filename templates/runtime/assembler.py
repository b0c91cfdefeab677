"""Works round two faults of ptxas 12.8 and 12.9 on Hopper. PTX that risks neither is left as it is.

A matrix in shared memory is described by 64 bits: its address, plus a constant whose upper half says how its rows are
swizzled. Where matrices of different widths reuse one address, ptxas can form that sum from a register that it has not
set. The kernel then faults or multiplies the wrong data. Built from its halves, the sum is safe. No release is known
to be free of this.

A product's left operand may be in registers. If every step of a loop has the same one, ptxas can give those registers
to another product's operand after the first step. They are safe if something after the loop seems to read them. NVIDIA
has fixed this in the ptxas 13.4 that Triton 3.9 uses.
"""

from __future__ import annotations

import hashlib
import re
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

KEEPS_OPERANDS = (13, 4)

_RELEASE = re.compile(rb"Cuda compilation tools, release (\d+)\.(\d+)")
_SUM = re.compile(r"(add\.s|or\.b)64\s+(%rd\d+), (%rd\d+), (-?\d{19});")
_BRANCH = re.compile(r"^\s*(@!?%p\d+ +)?bra(?:\.uni)?\s+(\$\w+);", re.MULTILINE)
_LEFT_OPERAND = re.compile(r"wgmma\.mma_async\S+ \{[^}]*\}, \{([^}]*)\}")
_WRITTEN = re.compile(r"^\s*(?:@!?%p\d+ +)?[a-z][\w.:]+\s+(%r\d+|\{[^}]*\}),", re.MULTILINE)


def mend(ptx: str, cubin: bytes = b"") -> str:
    """For the assembler that made `cubin`. From 13 on, it writes its release there."""
    if "wgmma" not in ptx:
        return ptx
    ptx, release = _split_sums(ptx), _RELEASE.search(cubin)
    return ptx if release and (int(release[1]), int(release[2])) >= KEEPS_OPERANDS else _keep_operands(ptx)


def _keep_operands(ptx: str) -> str:
    """Workaround `keep_operands`: each loop ends with stores of its unchanging operands, which never run."""

    def with_stores(branch: re.Match) -> str:
        start = ptx.find(f"\n{branch[2]}:", 0, branch.start())
        loop = ptx[start : branch.start()] if start >= 0 else ""
        written = set(re.findall(r"%r\d+", " ".join(_WRITTEN.findall(loop))))
        kept = [each for each in _LEFT_OPERAND.findall(loop) if written.isdisjoint(re.findall(r"%r\d+", each))]
        if not kept:
            return branch[0]
        steps = [".reg .pred never;", ".reg .b32 depth;", "mov.u32 depth, %nctaid.z;", "setp.gt.u32 never, depth, 1;"]
        steps += ["@never st.shared.v4.b32 [depth], {" + each + "};" for each in dict.fromkeys(kept)]
        stores = "\n{ " + " ".join(steps) + " }\n"
        return branch[0] + stores if branch[1] else stores + branch[0]

    return _BRANCH.sub(with_stores, ptx)


def _split_sums(ptx: str) -> str:
    """Workaround `split_descriptors`: where several widths share an address, none is left to a 64-bit sum."""
    addresses = set(re.findall(r"cvt\.u64\.u32\s+(%rd\d+),", ptx))
    uses = {(address, int(constant) >> 32) for _, _, address, constant in _SUM.findall(ptx) if address in addresses}
    if len(uses) == len({address for address, _ in uses}):
        return ptx

    def by_halves(found: re.Match) -> str:
        operation, result, address, constant = found.groups()
        high, low = divmod(int(constant) % 2**64, 2**32)
        if address not in addresses or low >= 2**31:
            return found[0]
        steps = f"cvt.u32.u64 low, {address}; {operation}32 low, low, {low}; mov.b64 {result}, {{low, {high}}};"
        return "{ .reg .b32 low; " + steps + " }"

    return _SUM.sub(by_halves, ptx)


def compile_mended(source: Any, target: Any = None, options: Any = None, **rest: Any) -> Any:
    compiled = triton.compile(source, target=target, options=options, **rest)
    ptx = compiled.asm.get("ptx", "")
    if "ir_override" not in compiled.metadata._fields or (safe := mend(ptx, compiled.asm.get("cubin", b""))) == ptx:
        return compiled
    path = get_cache_manager(hashlib.sha256(safe.encode()).hexdigest()).put(safe, "mended.ptx", binary=False)
    return triton.compile(source, target=target, options={**options, "ir_override": path}, **rest)


class _Mended(triton.JITFunction):
    compile = property(lambda self: compile_mended, lambda self, usual: None)  # Triton assigns its own, for each device


def mended(kernel: Any) -> Any:
    """For a `@triton.jit` kernel that has products."""
    if type(kernel) is triton.JITFunction:  # and not under the interpreter
        kernel.__class__ = _Mended
    return kernel
