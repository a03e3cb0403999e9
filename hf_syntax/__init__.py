"""Syntax for Hugging Face models.

The exports are imported lazily: importing torch takes seconds, and reading a treebank does not need it.
"""

from importlib import import_module

import wrapt

lazy from .corpora.constituency.treebank import load_trees
lazy from .corpora.dependency.labels import syntax_labels
lazy from .corpora.dependency.treebank import load_dependencies
lazy from .corpora.text import load_text
lazy from .errors import InputError
lazy from .inference.scorer import Scorer
lazy from .inference.span_parser import ChartParser
lazy from .models.keyphrase.model import KeyphraseConfig, KeyphraseTagger
lazy from .models.language_model import SETForCausalLM, SETModel
lazy from .models.registry import (
    AutoModelForConstituencyParsing,
    AutoModelForSyntacticPretraining,
    BertForSyntacticPretraining,
)
lazy from .models.set.configuration_set import SETConfig
lazy from .publishing.region_plots import plot_regions
lazy from .tokenization.parsing import DependencyCollator, encode_dependencies, label_vocabularies
lazy from .tokenization.tree_actions import TreeActionTokenizer
lazy from .tokenization.trees import TreeCollator, encode_trees
lazy from .trainers.retention_arguments import RetentionArguments, RetentionConfig
lazy from .trainers.retention_mixin import RetentionMixin
lazy from .trainers.retention_trainer import RetentionTrainer

__version__ = "0.6.0"
__all__ = [
    "AutoModelForConstituencyParsing",
    "AutoModelForSyntacticPretraining",
    "BertForSyntacticPretraining",
    "ChartParser",
    "DependencyCollator",
    "InputError",
    "KeyphraseConfig",
    "KeyphraseTagger",
    "RetentionArguments",
    "RetentionConfig",
    "RetentionMixin",
    "RetentionTrainer",
    "SETConfig",
    "SETForCausalLM",
    "SETModel",
    "Scorer",
    "TreeActionTokenizer",
    "TreeCollator",
    "encode_dependencies",
    "encode_trees",
    "label_vocabularies",
    "load_dependencies",
    "load_text",
    "load_trees",
    "plot_regions",
    "syntax_labels",
]

# Register the models and pipelines when transformers is imported, or immediately if it already has been.
wrapt.register_post_import_hook(lambda _: import_module(f"{__name__}.auto"), "transformers")
wrapt.register_post_import_hook(
    lambda _: import_module(f"{__name__}.inference.pipelines"), "transformers.pipelines"
)
