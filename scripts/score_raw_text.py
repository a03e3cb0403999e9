"""Parse the raw text of a treebank, and check the output with the official UD validator and scorer.

The result is one line of JSON. The exit status is 1 if the output is not valid at level 2.
"""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import pipeline
from udtools import udeval
from udtools.validator import Validator

from hf_syntax.corpora.dependency.sentence import Sentence
from hf_syntax.corpora.dependency.treebank import read_treebank
from hf_syntax.corpora.languages import get_model_language

METRIC_NAMES = ("Tokens", "Words", "Sentences", "UPOS", "UFeats", "Lemmas", "UAS", "LAS")


def join_sentences(sentences: Iterable[Sentence]) -> str:
    """Join sentences with a space, or with a blank line where the treebank marks a paragraph or document."""
    return "".join(
        ("\n\n" if any(line.startswith(("# newpar", "# newdoc")) for line in sentence.comments) else " ")
        + sentence.text
        for sentence in sentences
    ).lstrip()


def compute_f1_scores(gold_conllu: str, predicted_conllu: str) -> dict[str, float]:
    """Return the F1 of each metric of the CoNLL 2018 shared task, from 0 to 100."""
    gold = udeval.load_conllu(StringIO(gold_conllu), "gold", {})
    scores = udeval.evaluate(gold, udeval.load_conllu(StringIO(predicted_conllu), "predicted", {}))
    return {name.lower(): 100 * scores[name].f1 for name in METRIC_NAMES}


def validate_conllu(conllu: str, language: str) -> bool:
    """Return whether `conllu` is valid at level 2. The validator's errors go to stderr."""
    with TemporaryDirectory() as directory:
        (file := Path(directory, "predicted.conllu")).write_text(conllu, encoding="utf-8")
        return Validator(lang=language, level=2, output=sys.stderr).validate_files([str(file)]).passed()


def main(argv: Sequence[str] | None = None) -> int:
    """Score the model that `argv` names, and return the exit status."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model from train-encoder")
    parser.add_argument("treebank", help="the gold CoNLL-U data; of several splits, the test split")
    args = parser.parse_args(argv)
    sentences = read_treebank(args.treebank, default_split="test")
    parse = pipeline("dependency-parsing", model=args.model)
    output = parse(join_sentences(sentences))
    is_valid = validate_conllu(output, get_model_language(parse.model.config, None))
    scores = compute_f1_scores("".join(sentence.to_conllu() for sentence in sentences), output)
    print(json.dumps({"is_valid": is_valid, **scores}))
    return int(not is_valid)


if __name__ == "__main__":
    sys.exit(main())
