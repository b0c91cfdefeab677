"""Small random models of `transformers`, and batches for them."""

import torch
import transformers
from delta_calls import LIMITS

VOCABULARY, TOKENS = 50, 20
OUTPUTS, GRADIENTS = LIMITS[torch.float32]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "initializer_range": 0.2,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
CONFIGS = {
    "Qwen3NextConfig": SIZES | EXPERTS,
    "Qwen3_5TextConfig": SIZES | {"intermediate_size": 32},
    "Qwen3_5MoeTextConfig": SIZES | EXPERTS,
}


def qwen(config="Qwen3_5TextConfig", **options):
    """As transformers draws them, most heads forget within a token, which would hide a wrong state."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, config)(**CONFIGS[config] | options))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(parameter, -4, -1)
    return model


def padded_batch():
    mask = torch.ones(2, TOKENS, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": torch.randint(VOCABULARY, mask.shape), "attention_mask": mask}


def logits_and_gradients(model, batch):
    names, parameters = zip(*model.named_parameters(), strict=True)
    out = model(**batch, labels=batch["input_ids"], use_cache=False)
    return out.logits.detach(), dict(zip(names, torch.autograd.grad(out.loss, parameters), strict=True))
