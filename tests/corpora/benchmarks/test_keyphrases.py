import gzip
import json

import pytest

from hf_syntax import InputError
from hf_syntax.corpora.benchmarks.keyphrases import drop_gold_overlap, read_gold_keyphrases, stem_phrase
from hf_syntax.corpora.documents import Document
from tests.support.downstream import write_json_lines
from tests.support.tiny import get_shared_path


def test_drop_gold_overlap_shared_text_drops_document():
    long_sentence = "we bound the size of a minimum feedback vertex set ( FVS ) in every sparse graph ."
    gold = [
        Document.from_words("", text, [text.split()])
        for text in (long_sentence, "Sets of sparse graphs .", "G ) .")
    ]
    texts = [
        "A glued title We bound the size of a minimum feedback vertex set (FVS) in every sparse graph.",
        "Sets of sparse graphs. More.",
        "G. We bound the size of a set.",
    ]
    assert [
        document.text
        for document in drop_gold_overlap([Document.from_text("", text) for text in texts], gold)
    ] == texts[2:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"spans": [[0, 9]]}, r"line 1: \[0, 9\] is not a \[start, end\] among 3 characters"),
        ({"spans": [[1, 3]]}, "is ' b'; are the offsets shifted"),
        ({"spans": [0, 3]}, "0 is not a"),
        ({"spans": [[0.5, 3]]}, "is not a"),
        ({"spans": [[-1, 3]]}, "is not a"),
        ({"keyphrases": "a b"}, "no list of `keyphrases`"),
        ({"keyphrases": [1]}, "list of strings"),
    ],
)
def test_read_gold_keyphrases_invalid_record_raises(record, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_gold_keyphrases(str(write_json_lines(tmp_path / "gold.jsonl", [{"text": "a b"} | record])))


@pytest.mark.parametrize("span", [[2, 3], [2.0, 3.0], ["2", "3"]])
def test_read_gold_keyphrases_float_or_string_offsets_are_accepted(span, tmp_path):
    file = write_json_lines(tmp_path / "gold.jsonl", [{"text": "a b", "spans": [span]}])
    assert read_gold_keyphrases(str(file)).phrases == [[[(2, 3)]]]


@pytest.mark.slow
def test_read_gold_keyphrases_kp20k_matches_counts_and_stems():
    directory = get_shared_path("keyphrase/kp20k-small")
    sentence_gold, document_gold = (
        read_gold_keyphrases(str(directory)),
        read_gold_keyphrases(str(directory), "document"),
    )
    assert [sum(map(len, annotations)) for annotations in zip(*sentence_gold.phrases, strict=True)] == [
        457,
        450,
        437,
    ]
    assert sum(len(document.sentences) for document in document_gold.documents) == 8144
    remaining = drop_gold_overlap(document_gold.documents, sentence_gold.documents)
    assert 950 < len(remaining) < 1000
    assert not [
        gold
        for gold in sentence_gold.documents
        for document in remaining
        if len(gold.text) > 20 and gold.text in document.text
    ]
    with gzip.open(directory / "stem.devdata.test.jsonl.gz") as file:
        for document, line in zip(document_gold.documents[:50], file, strict=False):
            assert list(map(stem_phrase, document.get_words())) == json.loads(line)["sents"]
