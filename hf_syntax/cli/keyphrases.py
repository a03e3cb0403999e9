"""Extract key phrases. Prints one JSON object per document, with the phrases and their character offsets."""

import json
from argparse import ArgumentParser

from ..corpora.documents import read_documents
from ..corpora.languages import get_model_language
from ..corpora.sources import DataSource
from .options import SOURCE_HELP, add_document_options, add_encoding_option, add_model_options
lazy from ..inference.keyphrases import KeyphraseExtractor
lazy from ..models.loading import ModelKind, load_config, load_model
lazy from ..utils.progress import track_progress


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax keyphrases` with the arguments in `argv`."""
    parser = ArgumentParser("hf-syntax keyphrases", description=__doc__)
    parser.add_argument("file", help=f"input documents: {SOURCE_HELP}")
    add_model_options(parser)
    add_document_options(parser)
    add_encoding_option(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        help="probability that a phrase must exceed (default: the model's `threshold`, normally 0.9)",
    )
    args = parser.parse_args(argv)

    language = args.language or get_model_language(load_config(args.model))
    documents = read_documents(
        DataSource(args.file, args.encoding), unit=args.document_unit, language=language
    )
    extractor = KeyphraseExtractor(
        *load_model(args.model, ModelKind.KEYPHRASE_TAGGER, args.device, args.dtype)
    )
    predictions = track_progress(
        extractor.extract(documents, args.threshold), len(documents), unit="documents"
    )
    for document, phrases in zip(documents, predictions, strict=True):
        record = {"id": document.id, "keyphrases": [phrase._asdict() for phrase in phrases]}
        print(json.dumps(record, ensure_ascii=False))
