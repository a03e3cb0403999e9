import io
import json
from random import Random

import pandas as pd
import pytest

from hf_syntax import InputError, Scorer
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.scoring import NARROW_BEAM

STORIES = [
    ["Mr. Lee left the harbour.", "He said the word null.", '"Go," she said.'],
    ["It rained.", "The ferry left."],
]
ITEMS = [
    (1, "comma", ["While she read", ", the ferry", "left."]),
    (1, "bare", ["While she read", "the ferry", "left."]),
    (2, "bare", ["", "The old boat", "sank."]),
]
REGIONS = ["intro", "subject", "verb"]
MEASURES = ["surprisal", "entropy"]


@pytest.fixture(scope="module")
def scorer():
    return Scorer(make_tiny_causal_lm(), BYTE_TOKENIZER, measures=MEASURES)


def make_word_table():
    rows = [
        (item, number, position, word)
        for item, story in enumerate(STORIES, 1)
        for number, sentence in enumerate(story, 9)  # 10 sorts before 9 as text.
        for position, word in enumerate(sentence.split(), 1)
    ]
    table = pd.DataFrame(rows, columns=["item", "number", "in_sentence", "Word"])
    return table.assign(zone=table.groupby("item").cumcount() + 1)


def score_stories(scorer, context):
    outputs = [output for story in STORIES for output in scorer.surprisal(story, context)]
    return [value for output in outputs for value in output.surprisals]


def read_tsv(text):
    return pd.read_csv(io.StringIO(text), sep="\t", keep_default_na=False, na_values=[""])


@pytest.mark.parametrize("context", ["sentence", "document"])
@pytest.mark.parametrize(
    ("is_shuffled", "columns"),
    [
        (False, {}),
        (False, {"sentence_column": "number"}),
        (True, {"index_column": "zone"}),
        (True, {"index_column": "zone", "sentence_column": "number"}),
        (True, {"index_column": "in_sentence", "sentence_column": ["number"]}),
    ],
)
def test_score_table_of_words_keeps_rows_and_matches_sentences(scorer, is_shuffled, columns, context):
    words = make_word_table().assign(expected=score_stories(scorer, context))
    table = pd.concat([words.assign(subject="a"), words.assign(subject="b")])  # Its index has duplicates.
    table = table.sample(frac=1, random_state=0) if is_shuffled else table
    original = table.copy()
    result = scorer.score_table(table, word_column="word", document_column="item", context=context, **columns)
    pd.testing.assert_frame_equal(table, original)
    pd.testing.assert_frame_equal(result[table.columns], original)
    assert list(result)[len(table.columns) :] == ["sentence_id", "word_id", *MEASURES]
    assert result["surprisal"].tolist() == pytest.approx(table["expected"].tolist(), abs=1e-4)
    assert result["word_id"].tolist() == table["in_sentence"].tolist()
    assert result["sentence_id"].nunique() == 5


def test_score_table_of_words_with_full_text_reads_the_missing_words(scorer):
    table = make_word_table().assign(expected=score_stories(scorer, "document"))
    table["passage"] = [" ".join(STORIES[item - 1]) for item in table["item"]]
    table["Word"] = table["Word"].str.strip('.,"').str.lower()
    table = table[~table["zone"].isin([1, 4])].sample(frac=1, random_state=0)
    columns = {"word_column": "word", "column": "passage", "index_column": "zone", "document_column": "item"}
    result = scorer.score_table(table, context="document", **columns)
    assert result["surprisal"].tolist() == pytest.approx(table["expected"].tolist(), abs=1e-4)


def test_score_table_of_treebank_tokens_restores_spacing(scorer):
    result = scorer.score_table(pd.DataFrame({"w": ["Do", "n't", "go", ",", "Lee", "."]}), word_column="w")
    (expected,) = scorer.surprisal("Don't go, Lee.")
    assert result["surprisal"].groupby([0, 0, 1, 1, 2, 2]).sum().tolist() == pytest.approx(
        expected.surprisals
    )


def test_score_table_of_unspaced_words_rebuilds_sentences(scorer):
    result = scorer.score_table(
        pd.DataFrame({"w": ["猫", "が", "寝た。", "犬", "も", "寝た。"]}), word_column="w"
    )
    expected = [
        value for output in scorer.surprisal(["猫 が 寝た。", "犬 も 寝た。"]) for value in output.surprisals
    ]
    assert result["surprisal"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("columns", [{}, {"word_column": "text"}, {"region_columns": ["text"]}])
def test_score_table_without_rows_has_columns_of_measures(scorer, columns):
    result = scorer.score_table(pd.DataFrame({"text": []}), **columns)
    assert (len(result), list(result)[-2:]) == (0, MEASURES)


def test_score_table_keeps_input_column_with_name_of_measure(scorer):
    table = pd.DataFrame({"word": ["Dogs", "bark"], "surprisal": ["a", "b"], "word_id": [7, 8]})
    result = scorer.score_table(table, word_column="word", measures="surprisal")
    assert list(result) == [*table, "sentence_id", "surprisal_2"]
    pd.testing.assert_frame_equal(result[table.columns], table)


def test_score_table_of_sentences_has_one_row_for_each_word(scorer):
    table = pd.DataFrame({"word": [5, 6], "Sentence": STORIES[1]})
    result = scorer.score_table(table)
    assert list(result) == ["sentence_id", "word_id", "word", *MEASURES, "input_word"]
    assert result["input_word"].tolist() == [5, 5, 6, 6, 6]
    assert result["surprisal"].tolist() == pytest.approx(score_stories(scorer, "sentence")[-5:], abs=1e-4)


def make_region_table(form):
    if form == "wide":
        rows = [(item, condition, *texts) for item, condition, texts in ITEMS]
        return pd.DataFrame(rows, columns=["item", "condition", *REGIONS]), {"region_columns": REGIONS}
    rows = [
        (item, condition, *entry)
        for item, condition, texts in ITEMS
        for entry in zip(REGIONS, texts, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["item", "condition", "region", "text"])
    if form == "words":
        table = table.assign(text=table["text"].str.split(" ")).explode("text")
        return table.assign(time=range(len(table))), {"region_column": "region", "word_column": "text"}
    return table.sort_values("region", kind="stable") if form == "melted" else table, {
        "region_column": "region"
    }


@pytest.mark.parametrize("form", ["long", "melted", "wide", "words"])
def test_score_table_of_regions_sums_words(scorer, form, tiny_gpt2_directory, run_cli, tmp_path):
    table, columns = make_region_table(form)
    result = scorer.score_table(table, **columns)
    assert len(result) == 9
    assert "time" not in result
    regions = result.set_index(["item", "condition", "region"])
    (bare, comma) = scorer.surprisal(["While she read the ferry left.", "While she read, the ferry left."])
    sums = [sum(bare.surprisals[:3]), sum(bare.surprisals[3:5]), bare.surprisals[5]]
    assert [regions.loc[(1, "bare", name), "surprisal"] for name in REGIONS] == pytest.approx(sums, abs=1e-4)
    assert regions.loc[(1, "bare", "subject"), "entropy"] == pytest.approx(
        bare.measures["entropy"][4], abs=1e-4
    )
    assert regions.loc[(1, "comma", "verb"), "surprisal"] == pytest.approx(comma.surprisals[5], abs=1e-4)
    assert regions.loc[(1, "bare", "subject"), "text"] == "the ferry"
    assert pd.isna(regions.loc[(2, "bare", "intro"), "surprisal"])

    table.to_csv(tmp_path / "items.csv", index=False)
    flags = [
        part
        for name, value in columns.items()
        for part in (f"--{name}", *([value] if isinstance(value, str) else value))
    ]
    flags += ["--model", tiny_gpt2_directory, "--measures", *MEASURES, "--plot", tmp_path / "regions.svg"]
    printed = read_tsv(run_cli("surprisal", tmp_path / "items.csv", *flags))
    pd.testing.assert_frame_equal(
        printed.fillna({"text": ""}), result.reset_index(drop=True), check_dtype=False, atol=1e-4
    )
    assert all(
        f">{label}<" in (tmp_path / "regions.svg").read_text() for label in [*REGIONS, "comma", "entropy"]
    )


def shuffle_rows(table):
    return table.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("edit", "columns", "message"),
    [
        (shuffle_rows, {}, "row 2: most rows do not continue.*--index_column"),
        (lambda table: table.sort_values("Word")[["Word", "zone"]], {}, "--index_column"),
        (lambda table: table.loc[table.index.repeat(3), ["Word"]], {}, "--index_column"),
        (
            lambda table: table,
            {"index_column": "zone"},
            "'It' has the same index as 'Mr.' in dataframe, row 1",
        ),
        (
            lambda table: table.drop(2),
            {"index_column": "zone", "document_column": "item"},
            "row 3: 'the'.*word before",
        ),
        (
            lambda table: table.drop(0),
            {"index_column": "zone", "document_column": "item"},
            "row 1: 'Lee'.*word before",
        ),
        (
            lambda table: table.assign(item=table["item"].where(table["zone"] == 1)),
            {},
            "row 2: .*'item' is empty",
        ),
        (lambda table: table, {"index_column": "word"}, "row 1: the index 'Mr.'"),
        (lambda table: table, {"sentence_column": "trial"}, "no column 'trial'"),
        (lambda table: table.replace("He", None), {}, "row 6: no text.*keep_default_na"),
        (lambda table: table.replace("He", "#NAME?"), {}, "row 6: .*spreadsheet error"),
        (
            lambda table: table.assign(text="It rained."),
            {"column": "text"},
            "row 1: the word 'Mr.' is not in",
        ),
        (lambda table: pd.DataFrame({"word": ["so", "it"] * 1001}), {}, "2,002 words.*--sentence_column"),
        (
            lambda table: shuffle_rows(table.assign(number="s" + table["number"].astype(str))),
            {
                "index_column": "in_sentence",
                "sentence_column": "number",
                "document_column": "item",
                "context": "document",
            },
            "order of the sentences is unknown",
        ),
    ],
)
def test_score_table_with_ambiguous_rows_raises(scorer, edit, columns, message):
    with pytest.raises(InputError, match=message):
        scorer.score_table(edit(make_word_table()), word_column="word", **columns)


def test_score_table_with_repeated_region_raises(scorer):
    table, columns = make_region_table("long")
    with pytest.raises(InputError, match=r"row 4: a second region 'intro'.*--sentence_column"):
        scorer.score_table(table.rename(columns={"condition": "variant"}), **columns)
    assert scorer.score_table(table[["region", "text"]], **columns)["sentence_id"].tolist() == [
        1,
        1,
        1,
        2,
        2,
        2,
        3,
        3,
        3,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_score_table_of_random_words_has_input_rows(scorer, seed):
    rng = Random(seed)
    words = rng.choices(["the", "Ferry", "left.", "?", "", '"', "a b", "猫", "1984", "-ing", ","], k=30)
    result = scorer.score_table(pd.DataFrame({"word": words}), word_column="word")
    assert result["word"].tolist() == words
    assert result["surprisal"].isna().tolist() == [not word for word in words]


def test_surprisal_command_on_word_table_matches_score_table(scorer, tiny_gpt2_directory, run_cli, tmp_path):
    table = shuffle_rows(make_word_table()).reset_index(drop=True).assign(time=0.123456789)
    table.to_csv(tmp_path / "words.csv", index=False)
    arguments = ["surprisal", tmp_path / "words.csv", "--model", tiny_gpt2_directory, "--measures", *MEASURES]
    arguments += ["--word_column", "word", "--document_column", "item", "--index_column", "zone"]
    expected = scorer.score_table(table, word_column="word", document_column="item", index_column="zone")
    printed = read_tsv(run_cli(*arguments))
    pd.testing.assert_frame_equal(printed, expected, check_dtype=False, atol=1e-5)
    assert set(printed["time"]) == {0.123456789}
    records = list(map(json.loads, run_cli(*arguments, "--json").splitlines()))
    assert [record["surprisal"] for record in records] == pytest.approx(
        expected["surprisal"].tolist(), abs=1e-5
    )


def test_surprisal_command_keeps_word_that_equals_header(tiny_gpt2_directory, run_cli, tmp_path):
    (tmp_path / "words.txt").write_text("word\nA\nword\nleft.\n")
    stdout = run_cli(
        "surprisal", tmp_path / "words.txt", "--model", tiny_gpt2_directory, "--word_column", "word"
    )
    assert read_tsv(stdout)["word"].tolist() == ["A", "word", "left."]


@pytest.mark.slow
def test_score_table_with_trees_takes_sentences_from_them(trained_frozen_set_directory, tmp_path, caplog):
    trees = [
        "(ROOT (S (`` ``) (NP (PRP I)) (VP (VBP do) (RB n't)) ('' '')))",
        "(ROOT (S (NP (DT the) (JJ well-known) (NN ferry)) (VP (VBD peeked)"
        " (PP (IN into) (NP (DT the) (JJ crowded) (NN harbour))))))",
    ]
    (tmp_path / "gold.mrg").write_text("\n".join(reversed(trees)))
    table = pd.DataFrame(
        {
            "word": [
                "'I",
                "don't'",
                "the",
                "well-known",
                "ferry",
                "peaked",
                "into",
                "the",
                "crowded",
                "harbour",
            ]
        }
    )
    scorer = Scorer.from_pretrained(trained_frozen_set_directory, **NARROW_BEAM)
    measures = ["open_nonterminals", "parse_entropy", "parses"]
    result = scorer.score_table(table, word_column="word", trees=tmp_path / "gold.mrg", measures=measures)
    assert result["sentence_id"].tolist() == [1] * 2 + [2] * 8
    assert set(result["parse_entropy"]) == {0}
    expected_tree = "(S (NP the well - known ferry) (VP peaked (PP into (NP the crowded harbour"
    assert result["parses"].iloc[-1] == [{"tree": expected_tree, "probability": 1}]
    assert result["open_nonterminals"].iloc[-1] == 4
    assert "peeked" in caplog.text
    with pytest.raises(InputError, match=r"row 3: .*gold.mrg: no tree has the words 'a well-known"):
        scorer.score_table(table.replace("the", "a"), word_column="word", trees=tmp_path / "gold.mrg")
