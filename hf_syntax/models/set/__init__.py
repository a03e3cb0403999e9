"""SET, a Transformer Grammar: a language model that generates a sentence and its tree jointly.

This package is remote code: every checkpoint holds a copy, so it imports nothing from the rest of hf-syntax.
`models.language_model` adds model cards, safe loading and CPU kernels to it.

`transitions` converts actions to positions and says which keys each position attends to. `packing` arranges
those for complete sequences, and `cache` for decoding. Both produce an `attention` object, with which
`layers` run. One of the `heads` predicts the next action, and `generation` constrains that to trees.
`frozen` runs a frozen backbone, whose output `conditioning` and `latent_head` use.
"""

from pathlib import Path

CODE_FILES = sorted(file.name for file in Path(__file__).parent.glob("[a-z]*.py"))
