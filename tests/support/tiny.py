"""Tiny encoders, their tokenizer, and sample data."""

import os
import string
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, BertTokenizer

import hf_syntax
from hf_syntax import AutoModelForSyntacticPretraining, label_vocabularies
from hf_syntax.corpora.dependency.labels import SYNTAX_TASKS
from hf_syntax.corpora.dependency.treebank import convert_to_row, read_treebank

ROOT = Path(__file__).parents[2]
SAMPLE = Path(hf_syntax.__file__).parent / "corpora" / "sample"
TREES = SAMPLE.with_name("sample_trees")
ROWS = list(map(convert_to_row, read_treebank(SAMPLE, "train")))
MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]


def get_shared_path(relative_path, subdirectory="data"):
    """Return a path under HF_SYNTAX_SHARED, or skip the test if it does not exist."""
    path = Path(os.environ.get("HF_SYNTAX_SHARED", ROOT.parent / "shared"), subdirectory, relative_path)
    if not path.exists():
        pytest.skip(f"requires {relative_path}: set HF_SYNTAX_SHARED to the parent of {subdirectory}/")
    return path


def make_tokenizer():
    """Build a WordPiece tokenizer in which a short word is one token, and a long word one per letter."""
    letters = [*string.ascii_letters, "é"]
    words = sorted({word for row in ROWS for word in row["words"] if len(word) < 7})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *words]
    tokens = dict.fromkeys([*tokens, *(f"##{letter}" for letter in letters)])
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, do_lower_case=False)


TOKENIZER = make_tokenizer()


def make_tiny_config(model_type="bert", dropout=0.0, **overrides):
    """Build the config of a three-layer encoder for `TOKENIZER`."""
    defaults = {
        "hidden_size": 16,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "vocab_size": len(TOKENIZER),
        "pad_token_id": 0,
        "initializer_range": 0.2,
    }
    if model_type == "distilbert":
        defaults |= {"hidden_dim": 32, "dropout": dropout, "attention_dropout": dropout}
    elif model_type == "modernbert":
        defaults |= {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
        defaults |= {"intermediate_size": 32, "local_attention": 4}
    else:
        defaults |= {
            "intermediate_size": 32,
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": dropout,
        }
    return AutoConfig.for_model(model_type, **defaults | overrides)


def make_tiny_encoder(model_type="bert", tasks=SYNTAX_TASKS, **overrides):
    """Build a dependency parser with random heads. With zero heads, the loss would ignore the encoder."""
    torch.manual_seed(0)
    config = make_tiny_config(model_type, **overrides)
    model = AutoModelForSyntacticPretraining.from_config(
        config, syntax_labels=label_vocabularies(ROWS, tasks)
    )
    return _randomize_syntax_head(model)


def make_tiny_span_parser(model_type="bert", span_labels=("NP", "S", "VP"), **overrides):
    """Build a span parser with a random head."""
    torch.manual_seed(0)
    config = make_tiny_config(model_type, **overrides)
    model = hf_syntax.AutoModelForConstituencyParsing.from_config(config, span_labels=span_labels)
    return _randomize_syntax_head(model)


def _randomize_syntax_head(model):
    for weight in model.syntax_head.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    return model.eval()


def sample_heads(rng, word_count):
    """Sample the heads of a single-root dependency tree."""
    order = rng.sample(range(1, word_count + 1), word_count)
    heads = {word: rng.choice(order[:index]) if index else 0 for index, word in enumerate(order)}
    return [heads[word] for word in range(1, word_count + 1)]


def format_conllu_rows(*rows):
    """Format `(id, form, head, deprel)` tuples as CoNLL-U lines."""
    return "".join(
        f"{word_id}\t{form}\t_\tNOUN\t_\t_\t{head}\t{deprel}\t_\t_\n" for word_id, form, head, deprel in rows
    )
