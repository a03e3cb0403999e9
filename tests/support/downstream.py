"""Tiny data sets and models for classification and key-phrase tagging."""

import json
from pathlib import Path
from random import Random

import torch
from transformers import AutoModel

from hf_syntax.corpora.benchmarks.classification import read_classification
lazy from hf_syntax.workflows.keyphrases import build_untrained_extractor

from .tiny import ROWS, TOKENIZER, make_tiny_config

# Each term has ten tokens and no other span does, so a tagger can learn them even on a random encoder.
TERMS = ["ionic flask", "laser diode", "Bayes prior", "radix queue", "fuzzy graph"]
STOP_WORDS = ["the", "of", "and", "was", "in", "a"]
_WORDS = sorted({word for row in ROWS for word in row["words"] if word.islower() and 2 < len(word) < 7})[:8]
_GLUE_FORMATS = {  # The header and the row template of each task.
    "CoLA": ("", "x\t{label}\t\t{text}"),
    "RTE": ("index\tsentence1\tsentence2\tlabel\n", "0\t{text}\t{text_pair}\t{relation}"),
    "MRPC": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n", "{label}\t1\t2\t{text}\t{text_pair}"),
}


def write_glue(directory, example_count=24):
    """Write CoLA, RTE and MRPC in their official formats. The label is 1 if the first word is "the"."""
    rng = Random(0)
    for task, (header, template) in _GLUE_FORMATS.items():
        (directory / task).mkdir(parents=True)
        for split in ("train", "dev"):
            rows = (
                template.format(
                    label=label,
                    relation=("entailment", "not_entailment")[label],
                    text=" ".join([("a", "the")[label], *rng.choices(_WORDS, k=rng.randint(1, 3))]),
                    text_pair=rng.choice(_WORDS),
                )
                for label in [0, 1] * (example_count // 2)
            )
            (directory / task / f"{split}.tsv").write_text(header + "\n".join(rows) + "\n", encoding="utf-8")
    return directory


def read_training_table(file, label="1", **options):
    """Read `file` as the training data of a task whose evaluation data is one unrelated example."""
    columns = [name.lower() for name in options.get("text_columns", ())] or ["text", "review"]
    row = dict.fromkeys(columns, "unrelated") | {options.get("label_column", "label"): label}
    eval_file = write_json_lines(Path(str(file)).with_name("evaluation.jsonl"), [row])
    return read_classification(str(eval_file), file, **options)


def make_abstracts(count, seed):
    """Return annotated documents, in each of which two terms occur twice between stop words."""
    rng, records = Random(seed), []
    for index in range(count):
        text, spans, terms = "", [], rng.sample(TERMS, 2)
        for term in terms * 2:
            text += " ".join(["The", *rng.choices(STOP_WORDS, k=rng.randint(2, 4)), ""])
            spans.append([len(text), len(text) + len(term)])
            text += " ".join([term, *rng.choices(STOP_WORDS, k=3)]) + ". "
        records.append({"id": f"d{index}", "text": text, "spans": spans, "keyphrases": terms})
    return records


def make_random_extractor(directory, model_type="bert", device=None):
    """Save a random encoder of 5 layers in `directory`, and return a random tagger on its first 3."""
    torch.manual_seed(0)
    config = make_tiny_config(model_type, dropout=0.1, num_hidden_layers=5, max_position_embeddings=80)
    AutoModel.from_config(config).save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)
    extractor = build_untrained_extractor(str(directory), 3, device)
    for name, weight in extractor.model.classifier.named_parameters():
        torch.nn.init.normal_(weight, std=0.01 if "bias" in name else 0.4)
    return extractor


def write_json_lines(file, records):
    """Write one JSON object on each line, and return `file`."""
    file.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
    return file
