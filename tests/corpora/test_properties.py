"""Property tests for every reader, on random content with random encodings, line endings and corruption."""

import csv
import io
import json
import unicodedata
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import pytest
import yaml

from hf_syntax import InputError
from hf_syntax.cli.recipes import Recipe
from hf_syntax.corpora.benchmarks.minimal_pairs import read_paradigms
from hf_syntax.corpora.benchmarks.syntaxgym import Formula, join_regions, read_suites
from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.corpora.dependency.treebank import read_treebank
from hf_syntax.corpora.documents import read_documents
from hf_syntax.corpora.sources import DataSource, resolve_files
from hf_syntax.corpora.stimuli import read_stimuli
from hf_syntax.corpora.text import read_text
from tests.support.downstream import read_training_table
from tests.support.tiny import format_conllu_rows, sample_heads

WORDS = (
    "dog",
    "no",
    "null",
    "Größe",
    "café",
    "Việt",
    "собака",
    "كلب",
    "犬",
    "한글",
    "कुत्ता",
    "🐕",
    "1,5",
    "a;b",
)


def format_conllu(sentences, rng):
    return "".join(
        format_conllu_rows(*zip(range(1, 9), words, sample_heads(rng, len(words)), ["dep"] * 8, strict=False))
        + "\n"
        for words in sentences
    )


def format_trees(sentences, rng):
    separator = rng.choice(("", " ", "\n\t"))
    return "".join(f"( (S {separator.join(f'(NN {word})' for word in words)}))\n" for words in sentences)


def format_lines(sentences, _):
    return "".join(" ".join(words) + "\n" for words in sentences)


def make_table_formatter(delimiters):
    def format_text(sentences, rng):
        quoting = rng.choice((csv.QUOTE_MINIMAL, csv.QUOTE_ALL))
        writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(delimiters), quoting=quoting)
        writer.writerows(
            [("text", "label"), *((" ".join(words), index % 2) for index, words in enumerate(sentences))]
        )
        return text.getvalue().replace("\r", "")

    return format_text


def format_json_lines(sentences, rng):
    keys = ("text", "sentence_good", "sentence_bad")
    rows = (
        dict.fromkeys(keys, " ".join(words)) | {"label": index % 2} for index, words in enumerate(sentences)
    )
    return "".join(json.dumps(row, ensure_ascii=rng.random() < 0.5) + "\n" for row in rows)


def format_suite(sentences, rng):
    regions = ([{"region_number": 1, "content": " ".join(words)}] for words in sentences)
    items = [{"conditions": [{"condition_name": "a", "regions": item_regions}]} for item_regions in regions]
    suite = {"meta": {}, "predictions": [{"type": "formula", "formula": "(1;%a%) > 0"}], "items": items}
    return json.dumps(suite, ensure_ascii=False, indent=rng.choice((None, 1)))


def format_yaml(sentences, rng):
    return yaml.safe_dump({"a": list(map(" ".join, sentences))}, allow_unicode=rng.random() < 0.5)


def read_recipe(file):
    recipe = Recipe(file)
    return recipe.read_value(recipe.get_entries(recipe.root).get("a"))


def read_labeled_texts(file):
    return [example.texts[0] for example in read_training_table(file).train]


def read_stimulus_texts(file):
    return [stimulus.text for stimulus in read_stimuli(resolve_files(file))]


def read_document_words(file):
    return [" ".join(document.text.split()) for document in read_documents(file)]


class Reader(NamedTuple):
    suffix: str
    format_text: Callable  # Converts the words of each sentence to file content.
    read: Callable  # Returns the text of each sentence of a file.


READERS = {
    "CoNLL-U": Reader(
        "conllu", format_conllu, lambda file: [" ".join(sentence.words) for sentence in read_treebank(file)]
    ),
    "trees": Reader("mrg", format_trees, lambda file: [" ".join(tree.words) for tree in read_trees(file)]),
    "text": Reader("txt", format_lines, read_text),
    "stimuli": Reader("txt", format_lines, read_stimulus_texts),
    "stimuli in CSV": Reader("csv", make_table_formatter(",;"), read_stimulus_texts),
    "stimuli in TSV": Reader("tsv", make_table_formatter("\t"), read_stimulus_texts),
    "documents": Reader("txt", format_lines, read_document_words),
    "documents in CSV": Reader("csv", make_table_formatter(",;"), read_document_words),
    "documents in JSON": Reader("jsonl", format_json_lines, read_document_words),
    "labels in CSV": Reader("csv", make_table_formatter(",;"), read_labeled_texts),
    "labels in TSV": Reader("tsv", make_table_formatter("\t"), read_labeled_texts),
    "labels in JSON": Reader("jsonl", format_json_lines, read_labeled_texts),
    "pairs": Reader(
        "jsonl",
        format_json_lines,
        lambda file: [pair.good for pairs in read_paradigms(file).values() for pair in pairs],
    ),
    "suite": Reader(
        "json",
        format_suite,
        lambda file: [
            join_regions(regions) for item in read_suites(file)[0].items for regions in item.values()
        ],
    ),
    "recipe": Reader("yaml", format_yaml, read_recipe),
}
parametrize_readers = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)


def sample_sentences(rng):
    return [rng.choices(WORDS, k=rng.randint(1, 8)) for _ in range(rng.randint(2, 5))]


@pytest.fixture
def file(reader, tmp_path):
    """A path with spaces and glob characters. Each iteration overwrites it, which exposes stale caches."""
    (tmp_path / "my Daten é").mkdir()
    return tmp_path / "my Daten é" / f"a file [1].{reader.suffix}"


@parametrize_readers
def test_reader_any_encoding_and_line_ending_round_trips(reader, file):
    for rng in map(Random, range(40)):
        sentences = sample_sentences(rng)
        text = (
            rng.choice(("", "\n")) + reader.format_text(sentences, rng).rstrip("\n") + "\n" * rng.randrange(4)
        )
        text = unicodedata.normalize(rng.choice(("NFC", "NFD")), text).replace(
            "\n", rng.choice(("\n", "\r\n", "\r"))
        )
        file.write_bytes(text.encode(rng.choice(("utf-8", "utf-8-sig", "utf-16"))))
        actual = [unicodedata.normalize("NFC", sentence) for sentence in reader.read(str(file))]
        assert actual == list(map(" ".join, sentences))


@pytest.mark.slow
@parametrize_readers
def test_reader_corrupted_file_succeeds_or_reports_file_name(reader, file):
    error_count = 0
    for rng in map(Random, range(150)):
        data = bytearray(reader.format_text(sample_sentences(rng), rng).encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data))
            data[start : start + rng.randrange(9)] = rng.choice(b'"\t\n,;:()[]{}#-0*&\xff\0').to_bytes()
        file.write_bytes(data)
        try:
            reader.read(str(file))
        except InputError as error:
            assert str(file.parent) in str(error)
            error_count += 1
    assert error_count > 10


@parametrize_readers
def test_reader_8_bit_file_requires_encoding(reader, file):
    file.write_bytes(
        reader.format_text([["café", "a"], ["é", "b"]], Random(1))
        .replace("\\u00e9", "é")
        .replace("\\xE9", "é")
        .encode("cp1252")
    )
    with pytest.raises(InputError, match=r"line \d+: not UTF-8 text.*--encoding cp1252"):
        reader.read(str(file))
    if reader.suffix != "yaml":  # Recipes are always Unicode.
        assert reader.read(DataSource(file, "cp1252")) == ["café a", "é b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reader", "text", "limit"),
    [
        (
            READERS["CoNLL-U"],
            format_conllu_rows(*((index + 1, "a", index, "dep") for index in range(2001))),
            "2,000",
        ),
        (READERS["trees"], "(S" + " (NN a)" * 2001 + ")", "2,000"),
        (READERS["trees"], "(S " * 10**6, "10,000 brackets deep"),
        (READERS["text"], "a " * 2001, "2,000"),
        (READERS["stimuli"], "a" * 40_001, "40,000"),
        (READERS["pairs"], format_json_lines([["a"] * 2001], Random(0)), "2,000"),
        (READERS["suite"], "[" * 10**6, "nested too deeply"),
        (READERS["suite"], format_suite([["a"]], Random(0)).replace("> 0", "> 0" + " + 0" * 5000), "20,000"),
        (READERS["recipe"], "a: " + "[" * 60 + "]" * 60, "50 nesting levels"),
        (READERS["recipe"], "a: &a [*a]", "50 nesting levels"),
        (
            READERS["recipe"],
            "a0: &a0 x\n"
            + "".join(f"a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(40)),
            "100,000 values",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else value.suffix,
)
def test_reader_oversized_input_reports_limit(reader, text, limit, file):
    file.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=limit):
        reader.read(str(file))


def test_formula_random_expression_raises_or_matches_python():
    python_tokens = {
        "(1;%a%)": "5",
        "(*;%b%)": "7",
        "2": "2",
        "[": "(",
        "]": ")",
        "+": "+",
        "-": "-",
        "<": "<",
        ">": ">",
    }
    operands, operators, accepted_count = ["(1;%a%)", "(*;%b%)", "2"], ["+", "-", "+", "<", ">"], 0
    for rng in map(Random, range(3000)):
        tokens = [rng.choice(operators if index % 2 else operands) for index in range(rng.choice((3, 5, 7)))]
        for extra in rng.choice(("", "][", "][", "-", "[")):
            tokens.insert(rng.randint(0, len(tokens)), extra)
        try:
            formula = Formula(" ".join(tokens))
        except ValueError:
            continue
        accepted_count += 1
        assert formula.evaluate(lambda region: 5 if region.number else 7) is eval(
            " ".join(map(python_tokens.get, tokens))
        )
    assert 200 < accepted_count < 2000
