"""Replace the packaged model with a trained one, in float16. Its card, README.md, is edited by hand.

Usage: .venv/bin/python scripts/package_model.py runs/english-set
"""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from hf_syntax.packaged import PACKAGED_MODEL


def package_model(source: Path, destination: Path) -> None:
    """Copy the weights, the configs and the tokenizer. The package already has the modeling code."""
    destination.mkdir(exist_ok=True)
    weights = load_file(source / "model.safetensors")
    weights = {
        name: weight.half() if weight.is_floating_point() else weight for name, weight in weights.items()
    }
    save_file(weights, destination / "model.safetensors", metadata={"format": "pt"})
    (destination / "model.safetensors").chmod(0o644)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        content = json.loads((source / name).read_bytes())
        for key in ("auto_map", "is_local", "local_files_only"):
            content.pop(key, None)
        # Indentation would take over a third of the tokenizer's size.
        options = {"separators": (",", ":")} if name == "tokenizer.json" else {"indent": 2}
        (destination / name).write_text(
            json.dumps(content, ensure_ascii=False, **options) + "\n", encoding="utf-8"
        )


if __name__ == "__main__":
    package_model(Path(sys.argv[1]), Path(PACKAGED_MODEL))
