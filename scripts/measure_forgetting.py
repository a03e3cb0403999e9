"""Fine-tune a causal language model on CRAFT with trl's `SFTTrainer`, and measure what it learns and forgets.

The flags are those of `Settings` and of `RetentionConfig`. The result is one line of JSON.
"""

import gzip
import json
import os
import re
import statistics
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser
from trl import SFTConfig, SFTTrainer

from hf_syntax import RetentionConfig, RetentionMixin, Scorer, load_trees
from hf_syntax.corpora.benchmarks.minimal_pairs import read_paradigms
from hf_syntax.corpora.spacing import detokenize_words
from hf_syntax.evaluation.blimp import evaluate_blimp

DATA_DIRECTORY = Path(os.environ.get("HF_SYNTAX_SHARED", "../shared"), "data")
REPLAY_GENRES = ("bio", "fiction", "interview", "news", "voyage")  # AMALGUM's sixth is academic, like CRAFT.
SEQUENCE_LENGTH = 128
EVALUATION_SEQUENCES = {"dev": 48, "test": 96}
BLIMP_PAIRS = 20  # of each paradigm


@dataclass
class Settings:
    """The model, the run and the evaluation split. With `max_steps=0`, the initial model is scored."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    replay: Literal["text", "self"] = "text"
    lora_rank: int = 0
    learning_rate: float = 1e-4
    max_steps: int = 60
    split: Literal["dev", "test"] = "dev"
    output_dir: str | None = None  # receives the model, to score on the test split later


class RetentionSFTTrainer(RetentionMixin, SFTTrainer):
    """`SFTTrainer` with retention."""


def read_craft(split: str) -> list[str]:
    """Return the detokenized text of each article."""
    rows = load_trees(DATA_DIRECTORY / "constituency" / "craft" / f"{split}.tar.gz")
    return [
        " ".join("".join(detokenize_words(row["words"], row["tags"])).strip() for row in article)
        for _, article in groupby(rows, lambda row: row["document"])
    ]


def read_gzip_text(*path: str) -> str:
    """Read a compressed file in the data directory."""
    return gzip.decompress(DATA_DIRECTORY.joinpath(*path).read_bytes()).decode()


def read_wikitext(split: str) -> list[str]:
    """Return the detokenized paragraphs. Otherwise their unnatural spacing would dominate the loss."""
    text = read_gzip_text("wikitext-2", f"wiki.{'valid' if split == 'dev' else split}.raw.gz")
    lines = re.sub(r" @(.)@ ", r"\1", text).splitlines()
    return ["".join(detokenize_words(line.split())).strip() for line in lines if line.strip()[:1] not in "="]


def read_ewt(split: str) -> list[str]:
    """Return the text of each document."""
    documents = read_gzip_text("ud-ewt", f"en_ewt-ud-{split}.conllu.gz").split("# newdoc")[1:]
    return [" ".join(re.findall(r"^# text = (.*)", document, re.MULTILINE)) for document in documents]


def read_replay_documents() -> list[str]:
    """Return AMALGUM's documents in a random order."""
    texts = (read_gzip_text("amalgum", f"{genre}.txt.gz") for genre in REPLAY_GENRES)
    documents = [document for text in texts for document in text.strip().split("\n\n")]
    return Random(0).sample(documents, len(documents))


@torch.no_grad()
def compute_loss(model: Any, tokenizer: Any, texts: list[str], sequence_count: int) -> float:
    """Compute the nats per token of randomly chosen sequences, none of which spans two texts."""
    sequences = [
        token_ids[start : start + SEQUENCE_LENGTH]
        for token_ids in tokenizer(texts, verbose=False).input_ids
        for start in range(0, len(token_ids) - SEQUENCE_LENGTH + 1, SEQUENCE_LENGTH)
    ]
    batches = torch.tensor(Random(0).sample(sequences, sequence_count), device=model.device).split(8)
    return statistics.fmean(model(batch, labels=batch).loss.item() for batch in batches)


def compute_scores(model: Any, tokenizer: Any, split: str) -> dict[str, float]:
    """Compute the loss on each corpus and, for the test split, the accuracy on a sample of BLiMP."""
    model.eval()
    scores = {
        name: compute_loss(model, tokenizer, read_texts(split), EVALUATION_SEQUENCES[split])
        for name, read_texts in {"craft": read_craft, "wikitext": read_wikitext, "ewt": read_ewt}.items()
    }
    if split == "test":
        paradigms = read_paradigms(DATA_DIRECTORY / "blimp" / "blimp.tar.gz")
        sample = {name: Random(0).sample(pairs, BLIMP_PAIRS) for name, pairs in paradigms.items()}
        scores["blimp"] = evaluate_blimp(Scorer(model, tokenizer), sample)["accuracy"]
    return scores


def fine_tune(model: Any, tokenizer: Any, settings: Settings, config: RetentionConfig) -> dict[str, float]:
    """Train `model` in place, and return the held-out replay losses."""
    replay_dataset: Any = None
    if config.retention != "none":
        is_sampled = settings.replay == "self"
        replay_dataset = "self" if is_sampled else Dataset.from_dict({"text": read_replay_documents()})
    with TemporaryDirectory() as output_directory:
        trainer = RetentionSFTTrainer(
            model,
            SFTConfig(
                output_directory,
                learning_rate=settings.learning_rate,
                max_steps=settings.max_steps,
                warmup_steps=0.1,
                max_length=SEQUENCE_LENGTH,
                packing=True,
                packing_strategy="wrapped",
                bf16=False,
                activation_checkpointing=False,
                save_strategy="no",
                use_cpu=not torch.accelerator.is_available(),
            ),
            train_dataset=Dataset.from_dict({"text": read_craft("train")}),
            processing_class=tokenizer,
            peft_config=make_lora_config(settings.lora_rank) if settings.lora_rank else None,
            replay_dataset=replay_dataset,
            retention_config=config,
        )
        metrics = trainer.train().metrics
    if settings.lora_rank:
        trainer.model.merge_and_unload()
    return {name: value for name, value in metrics.items() if "replay" in name}


def make_lora_config(rank: int) -> LoraConfig:
    """Adapt every linear layer but the output layer."""
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def main() -> None:
    """Run the experiment that the command line describes."""
    settings, config = HfArgumentParser((Settings, RetentionConfig)).parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    results = fine_tune(model, tokenizer, settings, config) if settings.max_steps else {}
    if settings.output_dir:
        model.save_pretrained(settings.output_dir)
        tokenizer.save_pretrained(settings.output_dir)
    print(json.dumps(compute_scores(model, tokenizer, settings.split) | results))


if __name__ == "__main__":
    main()
