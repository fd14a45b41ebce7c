"""A pretrained transformer that is fine-tuned through low-rank adapters (Hu et al. 2022).

It takes the ids that `encoder=tokens` makes of a text. It needs the extra fl-dp[finetuning].
"""

from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AutoModel, AutoTokenizer


class Adapted(nn.Module):
    """A frozen base with adapters on its attention, and a dense layer on its tokens' mean."""

    def __init__(self, out_features, base="sentence-transformers/all-MiniLM-L6-v2", rank=4):
        super().__init__()
        self.padding = AutoTokenizer.from_pretrained(base).pad_token_id
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["query", "value"])
        # This freezes every weight but those of the adapters.
        self.base = inject_adapter_in_model(adapters, AutoModel.from_pretrained(base))
        self.head = nn.Linear(self.base.config.hidden_size, out_features)

    def forward(self, ids):
        real = ids != self.padding
        tokens = self.base(input_ids=ids, attention_mask=real).last_hidden_state
        return self.head((tokens * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1))
