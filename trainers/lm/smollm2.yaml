# The packaged model's backbone, briefly fine-tuned: the baseline of `scripts/benchmark frozen-search`.
from_pretrained: HuggingFaceTB/SmolLM2-135M
retention: none
max_steps: 100
save_strategy: no
