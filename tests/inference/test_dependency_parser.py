import io

import conllu
import pytest
from udtools.validator import Validator

from hf_syntax.corpora.dependency.conllu_reader import iter_conllu_sentences
from hf_syntax.corpora.text_file import TextFile
from hf_syntax.inference import dependency_parser, parser_batches
from hf_syntax.inference.dependency_parser import DependencyParse, DependencyParser
from tests.support.tiny import DEVICES, MODEL_TYPES, ROWS, TOKENIZER, format_conllu_rows, make_tiny_encoder


def test_parse_command_plain_text_passes_official_validator(run_cli, trained_encoder_directory, tmp_path):
    text = "The dog didn't bark. It slept.\n\n# 1 \u200b _ [SEP]\n" + "very " * 200 + "long\n"
    (tmp_path / "input.txt").write_text(text, encoding="utf-8")
    output = run_cli("parse", "--model", trained_encoder_directory, tmp_path / "input.txt")
    sentences = conllu.parse(output)
    assert [len(sentence) for sentence in sentences] == [7, 3, 7, 201]  # with the range of `didn't`
    words = [word for sentence in sentences for word in sentence if isinstance(word["id"], int)]
    assert all({"Phrase", "MainSub"} <= word["misc"].keys() for word in words)

    (tmp_path / "output.conllu").write_text(output, encoding="utf-8")
    report = io.StringIO()
    state = Validator(lang="en", level=2, output=report).validate_files([str(tmp_path / "output.conllu")])
    assert state.passed(), report.getvalue()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_dependency_parser_batch_matches_single_sentences_and_has_one_root(model_type):
    parser = DependencyParser(make_tiny_encoder(model_type), TOKENIZER)
    sentences = [row["words"] for row in ROWS[:12]]
    parses = parser.parse(sentences)
    assert parses == [parser.parse([words])[0] for words in sentences]
    for parse in parses:
        assert [deprel == "root" for deprel in parse.deprels] == [head == 0 for head in parse.heads]
        assert parse.heads.count(0) == 1


@pytest.fixture
def one_sentence_per_batch(monkeypatch):
    monkeypatch.setattr(
        parser_batches, "iter_batch_indices", lambda examples, _: [[index] for index in range(len(examples))]
    )


@pytest.mark.usefixtures("one_sentence_per_batch")
@pytest.mark.parametrize("device", DEVICES)
def test_dependency_parser_with_overlapping_batches_matches_single_sentences(device):
    parser = DependencyParser(make_tiny_encoder(), TOKENIZER)
    expected = [parser.parse([row["words"]], [row["heads"]])[0] for row in ROWS[:6]]
    parser.model.to(device)
    assert parser.parse([row["words"] for row in ROWS[:6]], [row["heads"] for row in ROWS[:6]]) == expected


@pytest.mark.usefixtures("one_sentence_per_batch")
def test_dependency_parser_starts_next_forward_pass_before_decoding(monkeypatch):
    model, events, decode = make_tiny_encoder(), [], dependency_parser.decode_mst_batch
    model.syntax_head.register_forward_hook(lambda *_: events.append("forward"))
    monkeypatch.setattr(
        dependency_parser, "decode_mst_batch", lambda *args: events.append("decode") or decode(*args)
    )
    DependencyParser(model, TOKENIZER).parse([["a"]] * 3)
    assert events == ["forward", "forward", "decode", "forward", "decode", "decode"]


@pytest.mark.parametrize(
    ("heads", "labels", "expected"),
    [
        ([0, 1, 1], {"deprel": ["obj", "root", "obj"]}, ["root", "conj", "obj"]),
        ([2, 0], {"coord": ["cc", "other"]}, ["dep", "root"]),
    ],
)
def test_deprels_without_ud_task_are_valid_relations(heads, labels, expected):
    assert DependencyParse(heads, labels, {}).deprels == expected


def test_annotate_without_ud_task_writes_label_to_misc():
    sentences = iter_conllu_sentences(TextFile.from_text("", format_conllu_rows((1, "a", 0, "root"))))
    (sentence,) = DependencyParser(make_tiny_encoder(tasks=["main_sub"]), TOKENIZER).annotate(sentences)
    assert sentence.rows[0]["misc"] in ("MainSub=main", "MainSub=sub")
