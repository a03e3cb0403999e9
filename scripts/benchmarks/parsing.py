"""The cost of predicting tags and lemmas, relative to parsing without them."""

from argparse import Namespace
from copy import deepcopy
from statistics import median

from hf_syntax.corpora.dependency.sentence import Sentence
from hf_syntax.corpora.dependency.treebank import read_treebank
from hf_syntax.errors import InputError
from hf_syntax.inference.dependency_parser import DependencyParser
from hf_syntax.models.loading import ModelKind, load_model
from hf_syntax.workflows.evaluation import sample_items

from .measuring import Metrics, measure_seconds
from .trained_models import resolve_flag

SENTENCES_PER_BATCH = 50
REPETITION_COUNT = 5


class ParsingBenchmark:
    """Parses a sample of the test set of `--treebank` with `--encoder`."""

    def __init__(self, args: Namespace) -> None:
        self.args = args

    def measure_tagger_cost(self) -> Metrics:
        """Alternate between the model and a copy without its tagger, and compare the median times."""
        model, tokenizer = load_model(resolve_flag(self.args, "encoder"), ModelKind.DEPENDENCY_PARSER)
        if model.syntax_head.tagger is None:
            raise InputError(f"--encoder={self.args.encoder} has no tagger")
        baseline = deepcopy(model)
        baseline.syntax_head.tagger, baseline.config.word_labels = None, {}
        treebank = read_treebank(self.args.treebank, default_split="test")
        sentences = sample_items(treebank, SENTENCES_PER_BATCH * self.args.batches)
        parsers = [DependencyParser(item, tokenizer) for item in (deepcopy(model), baseline)]
        rounds = [
            [measure_seconds(_write_parses, parser, sentences) for parser in parsers]
            for _ in range(REPETITION_COUNT)
        ]
        seconds, baseline_seconds = map(median, zip(*rounds, strict=True))
        word_count = sum(len(sentence.words) for sentence in sentences)
        return {"words_per_second": word_count / seconds, "relative_time": seconds / baseline_seconds}


def _write_parses(parser: DependencyParser, sentences: list[Sentence]) -> str:
    return "".join(sentence.to_conllu() for sentence in parser.annotate(sentences))
