"""Complete CoNLL-U from an encoder that has learned tags, lemmas and multiword tokens."""

import io
import json

import conllu
import pytest
import torch
from transformers import AutoModel, pipeline
from udtools import udeval

from hf_syntax.publishing.dependency_plots import compute_arc_levels
from scripts import score_raw_text
from tests.support.commands import assert_mentions, read_card, run_command
from tests.support.tagged_treebank import TAGGED_TREEBANK

TEXT = "Die  Hunde gingen zum Haus. Im Garten bellt er.\n\n\tEr hat gebellt.\n"


@pytest.fixture(scope="module")
def treebank_file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("treebank") / "de_tiny-ud-train.conllu").write_text(
        TAGGED_TREEBANK, "utf-8"
    )
    return file


@pytest.fixture(scope="module")
def tagging_encoder_directory(tiny_bert_directory, treebank_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tagging-encoder")
    flags = (
        "--model",
        tiny_bert_directory,
        "--train",
        treebank_file,
        "--max_steps",
        60,
        "--retention",
        "none",
    )
    run_command(
        "train-encoder",
        *flags,
        "--learning_rate",
        3e-3,
        "--dropout",
        0,
        "--bf16",
        False,
        "--output_dir",
        directory,
    )
    return directory


@pytest.fixture
def parse_file(run_cli, tagging_encoder_directory, tmp_path):
    def write_and_parse(name, content, *flags, **options):
        (tmp_path / name).write_text(content, encoding="utf-8", newline="")
        return run_cli("parse", tmp_path / name, "--model", tagging_encoder_directory, *flags, **options)

    return write_and_parse


def list_annotation(text):
    return [line.split("\t")[:8] for line in text.splitlines() if line[:1].isdigit()]


def assert_valid(output):
    assert score_raw_text.validate_conllu(output, "de")


def assert_ranges_spell_tokens(output, text):
    ranges = [
        (row["form"], row["misc"]["TokenRange"])
        for item in conllu.parse(output)
        for row in item
        if row["misc"]
    ]
    tokens = [text[slice(*map(int, offsets.split(":")))] for _, offsets in ranges]
    assert ["".join(token.split()) for token in tokens] == [form for form, _ in ranges]
    assert "".join("".join(tokens).split()) == "".join(text.split())


def test_raw_training_text_gives_valid_treebank_with_offsets_and_paragraphs(parse_file):
    output = parse_file("input.txt", TEXT)
    assert list_annotation(output) == list_annotation(TAGGED_TREEBANK)[:-3]
    assert ["# newpar" in sentence for sentence in output.strip().split("\n\n")] == [True, False, True]
    assert_ranges_spell_tokens(output, TEXT)
    assert_valid(output)
    assert parse_file("input.txt", "\ufeff" + TEXT.replace("\n", "\r\n")) == output


def test_raw_text_sentences_end_inside_quotations(parse_file):
    sentences = conllu.parse(parse_file("input.txt", '"Er bellt. Er hat gebellt."'))
    assert [sentence.metadata["text"] for sentence in sentences] == ['"Er bellt.', 'Er hat gebellt."']


def test_hard_wrapped_text_offsets_refer_to_original(parse_file):
    text = (
        "Die Hunde gingen heute zum alten Garten-\nhaus und sie bellten dort den ganzen Tag\nlang und laut.\n"
        * 3
    )
    output = parse_file("input.txt", text)
    assert "\tGarten-haus\t" in output
    assert_ranges_spell_tokens(output, text)


def test_pipeline_offsets_refer_to_each_string(tagging_encoder_directory):
    texts = [TEXT.replace("\n", "\r\n"), " Im Haus."]
    outputs = pipeline("dependency-parsing", model=str(tagging_encoder_directory))(texts)
    for output, text in zip(outputs, texts, strict=True):
        assert_ranges_spell_tokens(output, text)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", '{"id": 7, "text": "Im Haus.\\n\\nEr bellt."}\n{"id": "b-1", "text": " Zum"}\n', ()),
        ("a.csv", 'ID,Text\n7,"Im Haus.\n\nEr bellt."\nb-1," Zum"\n', ()),
        (
            "a.txt",
            'key,id,body\n7,0,"Im Haus.\n\nEr bellt."\nb-1,0," Zum"\n',
            ("--text_column", "body", "--id_column", "key"),
        ),
    ],
)
def test_table_documents_carry_ids(name, content, flags, parse_file):
    output = parse_file(name, content, *flags)
    assert [sentence.metadata.get("newdoc id") for sentence in conllu.parse(output)] == ["7", None, "b-1"]
    assert_valid(output)
    records = list(map(json.loads, parse_file(name, content, *flags, "--json").splitlines()))
    assert [(record["document"], record["paragraph"]) for record in records] == [
        ("7", 1),
        ("7", 2),
        ("b-1", 1),
    ]
    assert records[0]["words"] == ["In", "dem", "Haus", "."]
    assert records[0]["offsets"] == [[0, 2], [0, 2], [3, 7], [7, 8]]
    assert records[0]["multiword_tokens"] == [{"first": 1, "last": 2, "form": "Im"}]
    assert [record["lemmas"] for record in records] == [
        [row["lemma"] for row in sentence if isinstance(row["id"], int)] for sentence in conllu.parse(output)
    ]


def test_document_id_with_line_break_stays_one_comment(parse_file):
    output = parse_file("a.jsonl", json.dumps({"id": "a\n1\tb", "text": "Er bellt."}))
    assert output.startswith("# newdoc id = a 1 b\n# newpar\n")


@pytest.mark.parametrize(
    ("name", "content", "flags", "terms"),
    [
        ("a.csv", "id,body\n1,Er bellt.\n", (), ("a.csv", "--text_column")),
        ("a.jsonl", '{"text": "Er bellt."}\n{"text": 3}\n', (), ("a.jsonl", "line 2", "no text")),
        ("a.csv", "id,text\n1,Er bellt.\n", ("--id_column", "key"), ("a.csv", "'key'")),
    ],
)
def test_invalid_table_raises(name, content, flags, terms, parse_file):
    assert_mentions(parse_file(name, content, *flags, fails=True), *terms)


def test_conllu_input_gets_predicted_tags_unless_kept(parse_file):
    changed = TAGGED_TREEBANK.replace("\tHund\tNOUN\t", "\tKatze\tX\t")
    assert "\tHund\tNOUN\t" in parse_file("a.conllu", changed)
    assert "\tKatze\tX\t" in parse_file("a.conllu", changed, "--keep_tags")


def test_evaluate_attachment_matches_official_scorer(
    parse_file, run_cli, tagging_encoder_directory, tmp_path
):
    gold = TAGGED_TREEBANK.replace("\tHund\tNOUN", "\tHunde\tX").replace("Tense=Past", "Tense=Pres")
    gold = gold.replace("Gender[psor]=Masc|", "").replace("\tgehen\t", "\tgang\t")
    treebanks = (
        udeval.load_conllu(io.StringIO(text), "", {}) for text in (gold, parse_file("gold.conllu", gold))
    )
    official = udeval.evaluate(*treebanks)
    flags = ("--model", tagging_encoder_directory, "--data", tmp_path / "gold.conllu", "--json")
    scores = json.loads(run_cli("evaluate", "attachment", *flags))
    for name in ("UPOS", "UFeats", "Lemmas"):
        assert 80 < scores[name.lower()] == pytest.approx(100 * official[name].f1)
        assert scores[name.lower()] < 100


def test_score_raw_text_reports_official_f1_of_resegmented_text(tagging_encoder_directory, tmp_path, capsys):
    gold = TAGGED_TREEBANK.partition("# sent_id = 4")[0].replace("\tHund\t", "\tHunde\t")
    (tmp_path / "gold.conllu").write_text(gold, "utf-8")
    assert score_raw_text.main([str(tagging_encoder_directory), str(tmp_path / "gold.conllu")]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.pop("lemmas") == pytest.approx(100 * 16 / 17)
    assert scores.pop("is_valid")
    assert set(scores.values()) == {100}


def test_score_raw_text_validation_rejects_missing_upos():
    assert score_raw_text.validate_conllu(TAGGED_TREEBANK, "de")
    assert not score_raw_text.validate_conllu(TAGGED_TREEBANK.replace("\tNOUN\t", "\t_\t"), "de")


def test_plot_draws_words_tags_and_relations(parse_file, tmp_path):
    output = parse_file("a.txt", "Er hat $x$ gebellt .", "--pretokenized", "--plot", tmp_path / "a.svg")
    assert output.startswith("# newpar")
    assert_mentions((tmp_path / "a.svg").read_text("utf-8"), ">gebellt<", ">PRON<", ">root<", ">$x$<")


def test_arc_levels_nest_longer_arcs_above_shorter_ones():
    assert compute_arc_levels([3, 3, 0, 5, 3, 3]) == [2, 1, 4, 1, 2, 3]
    assert compute_arc_levels([0]) == [1]


def test_auto_model_loads_encoder_weights(tagging_encoder_directory):
    model, loading_info = AutoModel.from_pretrained(tagging_encoder_directory, output_loading_info=True)
    assert not loading_info["missing_keys"]
    assert model.config.syntax_format_version == 2
    assert model(torch.tensor([[2, 5, 3]])).last_hidden_state.isfinite().all()
    assert "It predicts no XPOS tags" in read_card(tagging_encoder_directory)


@pytest.mark.parametrize("flags", [("--tagging", False), ("--task", "coord")])
def test_further_training_without_tagging_drops_stale_tagger(
    flags, tagging_encoder_directory, treebank_file, run_cli, tmp_path
):
    directory = tmp_path / "model"
    run_cli(
        "train-encoder",
        "--model",
        tagging_encoder_directory,
        "--train",
        treebank_file,
        "--max_steps",
        1,
        *flags,
        "--output_dir",
        directory,
    )
    config = json.loads((directory / "config.json").read_bytes())
    assert ("word_labels" in config, config["syntax_format_version"]) == (False, 1)
