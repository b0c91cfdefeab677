"""Times each backward that adds atomically on a GPU, as it is and in order, and keeps the results."""

import json
from functools import partial

import torch
from suite import FOLDER

from cubeloom.codegen.project import write_files
from cubeloom.codegen.trials.bench import device_time
from cubeloom.codegen.trials.cases import Case, forward_backward, make_cotangents
from cubeloom.codegen.trials.subject import load_subject

OPERATORS = {
    "sparse_flash_attention": "sparse_attention",
    "npu_sparse_flash_mla": "sparse_mla",
    "latent_sparse_attention": "latent_attention",
    "npu_dense_lightning_indexer_grad_kl_loss": "indexer",
    "npu_sparse_lightning_indexer_grad_kl_loss": "indexer",
    "fused_chunk_kda": "kda",
    "causal_short_conv": "short_conv",
    "fused_attnres": "attnres",
    "npu_mhc_pre_sinkhorn": "mhc",
    "gated_rms_norm": "gated_norm",
}


def times(name: str) -> list[float]:
    """Milliseconds of the backward. A loss forms its gradients in the forward, so that counts too."""
    subject = load_subject(FOLDER.parent / "specs" / OPERATORS[name], FOLDER.parent / "generated")
    operator, case = next(op for op in subject.family.operators if op.name == name), Case(subject.family.typical())
    call = partial(forward_backward, operator, subject.operator(operator), subject.inputs(operator, case, "cuda"))
    found = []
    for ordered in (False, True):
        torch.use_deterministic_algorithms(ordered)
        call(seeds := make_cotangents(operator, case, "cuda"))
        forward, both = (device_time(partial(call, each), torch.cuda)["device_ms"] for each in ([], seeds))
        found.append(round(both if name.endswith("loss") else both - forward, 3))
    torch.use_deterministic_algorithms(False)
    return found


def main() -> None:
    results = {"device": torch.cuda.get_device_name(), "ms": {name: times(name) for name in OPERATORS}}
    write_files({FOLDER / "results.ordered.json": json.dumps(results) + "\n"})


if __name__ == "__main__":
    main()
