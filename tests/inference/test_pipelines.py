import json
import pickle
import shutil
from functools import partial

import conllu
import pytest
import torch
from transformers import AutoModelForMaskedLM, pipeline

from hf_syntax import InputError, Scorer
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.processes import run_python
from tests.support.scoring import NARROW_BEAM, SENTENCES
from tests.support.tiny import SAMPLE, TREES, format_conllu_rows, make_tiny_config

GERMAN_SENTENCE = "Am 4. Mai kam z.B. der Lotse bzw. die Lotsin im Hafen an."


def make_tiny_distilbert():
    return AutoModelForMaskedLM.from_config(make_tiny_config("distilbert"))


@pytest.fixture(scope="module")
def dependency_pipeline(trained_encoder_directory):
    return pipeline("dependency-parsing", model=str(trained_encoder_directory))


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import hf_syntax; from transformers import pipeline",
        "from transformers import pipeline; import hf_syntax",
    ],
)
def test_import_in_either_order_registers_pipelines(imports, trained_encoder_directory):
    program = f"{imports}; import sys; print(pipeline('dependency-parsing', model=sys.argv[1])('Go'))"
    (sentence,) = conllu.parse(run_python("-c", program, trained_encoder_directory).stdout)
    assert [(word["form"], word["head"], word["deprel"]) for word in sentence] == [("Go", 0, "root")]


def test_dependency_pipeline_matches_parse_command(
    run_cli, dependency_pipeline, trained_encoder_directory, tmp_path
):
    text = "The dog didn't bark. It slept.\n\n# 1 \u200b _ [SEP]\n" + "very " * 200 + "long\n"
    (file := tmp_path / "input.txt").write_text(text, encoding="utf-8")
    expected = run_cli("parse", "--model", trained_encoder_directory, file)
    assert dependency_pipeline([text, "", "Go."]) == [expected, "", dependency_pipeline("Go.")]


def test_dependency_pipeline_pretokenized_input_is_not_split(dependency_pipeline):
    (sentence,) = conllu.parse(dependency_pipeline("don't . go", input_format="pretokenized"))
    assert [word["form"] for word in sentence] == ["don't", ".", "go"]


def test_dependency_pipeline_conllu_input_ignores_gold_tree_and_keeps_other_columns(dependency_pipeline):
    gold = (SAMPLE / "sample-dev.conllu").read_text()
    gold += format_conllu_rows((1, "a b", 0, "root"), ("1.1", "c", "_", "_"))
    gold_rows = [line.split("\t") for line in gold.splitlines()]
    unannotated = "\n".join(
        "\t".join([*row[:6], "_", "_", *row[8:]] if len(row) == 10 else row) for row in gold_rows
    )
    parse = partial(dependency_pipeline, keep_tags=True)
    output = parse(unannotated)
    assert output == parse(gold) == parse(output)
    for gold_row, line in zip(gold_rows, output.splitlines()[:-1], strict=True):
        row = line.split("\t")
        assert row[:6] == gold_row[:6]
        assert ("SpaceAfter=No" in row[-1]) == ("SpaceAfter=No" in gold_row[-1])


def test_dependency_pipeline_conllu_input_clears_deps(dependency_pipeline):
    gold = format_conllu_rows((1, "a", 0, "root"), ("1.1", "b", "_", "_"))
    lines = dependency_pipeline(gold.replace("\t_\t_\n", "\t0:root\t_\n")).strip().splitlines()
    assert [line.split("\t")[8] for line in lines] == ["_", "_"]


def test_dependency_pipeline_untrained_model_raises(tiny_bert_directory):
    with pytest.raises(InputError, match="no trained syntax heads"):
        pipeline("dependency-parsing", model=str(tiny_bert_directory))


def test_pipeline_save_pretrained_round_trips_without_remote_code(dependency_pipeline, tmp_path):
    dependency_pipeline.save_pretrained(tmp_path)
    assert pipeline("dependency-parsing", model=str(tmp_path))("Go.") == dependency_pipeline("Go.")
    assert list(tmp_path.glob("*.py")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_fixture", "context"), [("trained_set_directory", "sentence"), ("tiny_gpt2_directory", "document")]
)
def test_surprisal_pipeline_matches_scorer(model_fixture, context, request):
    model_directory = str(request.getfixturevalue(model_fixture))
    surprisal_pipeline = pipeline("surprisal", model=model_directory, **NARROW_BEAM)
    expected = Scorer.from_pretrained(model_directory, **NARROW_BEAM).surprisal(SENTENCES[:2], context)
    _, rows = surprisal_pipeline(SENTENCES[:2], context=context)
    assert [row["surprisal"] for row in rows] == pytest.approx(expected[1].surprisals, abs=1e-4)
    assert [row["word"] for row in surprisal_pipeline(SENTENCES[0])] == expected[0].words


def test_surprisal_pipeline_bfloat16_checkpoint_loads_in_float32_by_default(run_cli, tmp_path):
    model_directory, text = str(tmp_path / "model"), "The ferry left."
    make_tiny_causal_lm().bfloat16().save_pretrained(model_directory)
    BYTE_TOKENIZER.save_pretrained(model_directory)
    (file := tmp_path / "a.txt").write_text(text)
    expected = json.loads(run_cli("surprisal", "--model", model_directory, file, "--json"))
    rows = pipeline("surprisal", model=model_directory)(text)
    assert [row["surprisal"] for row in rows] == pytest.approx(expected["surprisals"], abs=1e-4)
    assert pipeline("surprisal", model=model_directory, dtype="bfloat16").model.dtype == torch.bfloat16


def test_pipeline_unknown_option_raises(tiny_gpt2_directory):
    with pytest.raises(TypeError, match="word_boundary"):
        pipeline("surprisal", model=str(tiny_gpt2_directory), word_boundary=False)
    with pytest.raises(TypeError, match="contex"):
        pipeline("surprisal", model=str(tiny_gpt2_directory))("Go on.", contex="document")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train-encoder", "train-parser", "train-lm"])
def test_language_saved_by_training_is_default_for_inference(run_cli, command, tiny_bert_directory, tmp_path):
    is_dependency_parser, model_directory = command == "train-encoder", str(tmp_path / "de")
    flags = ("--hidden_size", 8) if command == "train-lm" else ("--model", tiny_bert_directory)
    flags += ("--train", SAMPLE if is_dependency_parser else TREES, "--max_steps", 2)
    run_cli(command, *flags, "--language", "de", "--output_dir", model_directory)

    (file := tmp_path / "a.txt").write_text(GERMAN_SENTENCE)
    parse_command = ("parse", "--model", model_directory, file, "--beam", 5)
    output = run_cli(*parse_command)
    assert output == run_cli(*parse_command, "--language", "de")
    assert output != run_cli(*parse_command, "--language", "en")
    task, options = (
        ("dependency-parsing", {}) if is_dependency_parser else ("constituency-parsing", {"beam": 5})
    )
    assert pipeline(task, model=model_directory)(GERMAN_SENTENCE, **options).strip() == output.strip()
    if command == "train-lm":
        (scores,) = Scorer.from_pretrained(model_directory, **NARROW_BEAM).surprisal(GERMAN_SENTENCE)
        assert "z.B." in scores.trees[0].tree


@pytest.mark.slow
def test_language_is_inferred_from_ud_file_name(run_cli, tiny_bert_directory, tmp_path):
    treebank_file = shutil.copy(SAMPLE / "sample-train.conllu", tmp_path / "de_gsd-ud-train.conllu")
    flags = ("--model", tiny_bert_directory, "--train", treebank_file, "--max_steps", 2)
    run_cli("train-encoder", *flags, "--output_dir", tmp_path / "de")
    assert pipeline("dependency-parsing", model=str(tmp_path / "de"))(GERMAN_SENTENCE).count("# text") == 1


@pytest.mark.parametrize(
    "task", ["dependency-parsing", "constituency-parsing", "surprisal", "keyphrase-extraction"]
)
@pytest.mark.parametrize(
    "make_model", [make_tiny_causal_lm, make_tiny_distilbert], ids=["gpt2", "distilbert"]
)
def test_pipeline_pickled_weights_raises_without_unpickling(task, make_model, tmp_path, monkeypatch):
    """If a task does not support the model type, `pipeline` tries the class in `config.architectures`."""
    model = make_model()
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("`torch.load` was called"))
    with pytest.raises(pickle.UnpicklingError, match="its weights are a pickle"):
        pipeline(task, model=str(tmp_path))
