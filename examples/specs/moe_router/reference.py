from torch import Tensor


def route(x: Tensor, logits: Tensor, top_k: int = 8) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scores, chosen = (each[:, :top_k] for each in logits.double().sort(descending=True, stable=True))
    order = chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=logits.shape[1]).cumsum(0)
    return x[order // top_k], ends, order.argsort().view(chosen.shape), scores.softmax(1)


CASES = [{"tokens": 21, "experts": 37, "top_k": 3, "width": 200}]
