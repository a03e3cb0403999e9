import json
import math
from unittest import mock

import pandas
import pytest
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

from hf_syntax import InputError, Scorer
from hf_syntax.corpora.constituency.brackets import extract_spans
from hf_syntax.corpora.spacing import segment_words
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.scoring import NARROW_BEAM


@pytest.fixture(scope="module")
def set_scorer(trained_set_directory):
    return Scorer.from_pretrained(str(trained_set_directory), **NARROW_BEAM)


@pytest.fixture(scope="module")
def gpt2_scorer(tiny_gpt2_directory):
    return Scorer.from_pretrained(str(tiny_gpt2_directory))


@pytest.mark.slow
def test_surprisal_input_word_sums_its_treebank_words(set_scorer, trained_set_directory):
    (output,) = set_scorer.surprisal("“Don’t go,” she said.")
    pretokenized_scorer = Scorer.from_pretrained(str(trained_set_directory), pretokenized=True, **NARROW_BEAM)
    (pretokenized_output,) = pretokenized_scorer.surprisal('" Do n\'t go , " she said .')
    bits = pretokenized_output.surprisals
    assert output.words == ["“Don’t", "go,”", "she", "said."]
    assert output.surprisals == pytest.approx(
        [sum(bits[:3]), sum(bits[3:6]), bits[6], sum(bits[7:])], abs=1e-3
    )
    assert output.total > sum(output.surprisals)  # It includes the final closing nonterminals.
    assert extract_spans(output.trees[0].tree) == extract_spans(pretokenized_output.trees[0].tree)
    assert "n’t" in output.trees[0].tree


def test_surprisal_nfd_input_matches_nfc_and_keeps_its_characters(set_scorer):
    nfc_output, nfd_output = set_scorer.surprisal(["A café.", "A cafe\u0301."])
    assert nfc_output.surprisals == nfd_output.surprisals
    assert (nfc_output.words[1], nfd_output.words[1]) == ("café.", "cafe\u0301.")


def test_surprisal_nfc_input_is_segmented_once(gpt2_scorer, monkeypatch):
    spy = mock.Mock(wraps=segment_words)
    monkeypatch.setattr("hf_syntax.inference.input_words.segment_words", spy)
    monkeypatch.setattr("hf_syntax.corpora.parser_input.segment_words", spy)
    gpt2_scorer.surprisal("A café.")
    spy.assert_called_once()


@pytest.mark.parametrize("context", ["sentence", "document"])
def test_surprisal_no_sentences_returns_empty_list(gpt2_scorer, context):
    assert gpt2_scorer.surprisal([], context) == []


def test_surprisal_pandas_series_matches_string(gpt2_scorer):
    assert gpt2_scorer.surprisal(pandas.Series(["Go on"])) == gpt2_scorer.surprisal("Go on")


@pytest.mark.parametrize(
    ("text", "message"), [(" ", "empty"), ("a " * 2001, "the limit")], ids=["empty", "long"]
)
def test_surprisal_invalid_sentence_raises(gpt2_scorer, text, message):
    with pytest.raises(InputError, match=message):
        gpt2_scorer.surprisal(text)


@pytest.mark.parametrize(
    "value",
    [
        pandas.DataFrame({"text": ["Go"]}),
        Dataset.from_dict({"text": ["Go"]}),
        {"a": "Go"},
        ["Go", math.nan],
        [["Go"]],
        None,
    ],
    ids=["data frame", "data set", "dict", "nan", "nested", "none"],
)
def test_surprisal_non_string_input_raises_type_error(gpt2_scorer, tiny_gpt2_directory, value):
    with pytest.raises(TypeError, match="`sentences"):
        gpt2_scorer.surprisal(value)
    with pytest.raises(TypeError, match="`inputs"):
        pipeline("surprisal", model=str(tiny_gpt2_directory))(value)


def test_document_context_sentence_level_model_raises(run_cli, set_scorer, trained_set_directory, tmp_path):
    (file := tmp_path / "a.txt").write_text("Go on.\nWe left.")
    flags = ("--model", trained_set_directory, "--context", "document")
    for command in (("surprisal", file), ("evaluate", "perplexity", "--data", file)):
        assert "trained on single sentences" in run_cli(*command, *flags, fails=True)
    with pytest.raises(InputError, match="trained on single sentences"):
        list(set_scorer.stream([["Go on.", "We left."]]))


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["tiny_gpt2_directory", "trained_set_directory"])
def test_protocol_in_command_output_is_same_for_every_model(run_cli, model_fixture, request, tmp_path):
    flags = ("--model", request.getfixturevalue(model_fixture), "--beam", 5)
    (file := tmp_path / "a.txt").write_text("Go on.")
    assert json.loads(run_cli("surprisal", *flags, file, "--json"))["protocol"] == {
        "start_token": "always",
        "spacing": "natural",
        "word_boundaries": "corrected",
        "dtype": "float32",
    }
    assert "[protocol]" in run_cli("evaluate", "perplexity", *flags, "--data", file)


def test_scorer_encoder_raises(tiny_bert_directory):
    with pytest.raises(InputError, match="not a causal"):
        Scorer(AutoModelForCausalLM.from_pretrained(tiny_bert_directory), BYTE_TOKENIZER)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_tiny_causal_lm("llama", is_causal=False),
        lambda: make_tiny_causal_lm("gemma3_text", use_bidirectional_attention=True),
        lambda: AutoModelForCausalLM.from_config(
            AutoConfig.for_model("xlnet", vocab_size=400, d_model=8, n_layer=1, n_head=2, d_inner=8)
        ),
    ],
    ids=["llama", "gemma3", "xlnet"],
)
def test_scorer_bidirectional_decoder_raises(make_model):
    with pytest.raises(InputError, match="depend on later tokens"):
        Scorer(make_model(), BYTE_TOKENIZER)
