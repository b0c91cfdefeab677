"""Lowers a kernel to the linalg text that the back end reads."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from functions import rebuild, resolve
from spellings import LaterRelease
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource

HIDDEN_ARGUMENTS = 2


def answer(request: dict[str, Any]) -> dict[str, Any]:
    later = LaterRelease() if request["later"] else None
    backend = ascend.AscendBackend(GPUTarget("npu", request["chip"], 0))
    options = backend.parse_options(request["options"])
    context = ir.context()
    ir.load_dialects(context)
    constants = {name: resolve(value, []) for name, value in request["constants"].items()}
    source = ASTSource(rebuild(request["functions"]), dict(request["signature"]), constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    options = replace(options, debug=False)  # from here on it would only write files
    metadata = dict(vars(options))
    try:
        module = ascend.make_ttir(module, metadata, options)
    except RuntimeError as error:
        return {"error": str(error), "raised_as": "MLIRCompilationError"}
    linalg = ascend.ttir_to_linalg(module, metadata, options, named_ops=True)
    linalg, _ = ascend._parse_linalg_metadata(linalg, metadata)
    names = [name for name, _ in request["signature"] if name not in constants]
    only_stored = re.findall(r"%arg(\d+): memref<[^>]*> \{[^}]*tt\.tensor_kind = 1", linalg)
    return {
        "ttir": str(module),
        "linalg": later.rewrite(linalg) if later else linalg,
        "mode": metadata["mix_mode"],
        "split": bool(later and later.splits),
        "outputs": [names[int(number) - HIDDEN_ARGUMENTS] for number in only_stored],
    }
