import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM

from hf_syntax import BertForSyntacticPretraining, InputError, KeyphraseTagger
from hf_syntax.models.loading import ModelKind, check_is_causal, load_model
from tests.support import backbone
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.tiny import TOKENIZER, make_tiny_config, make_tiny_encoder, make_tiny_span_parser

CHECKPOINTS = ("bert", "headless", "dependency", "span", "tagger", "set", "gpt2")
ENCODERS = ("bert", "headless", "dependency", "span")
# For each kind, the class that each accepted checkpoint loads as, and the error for all other checkpoints.
EXPECTED_RESULTS = {
    ModelKind.ENCODER: (dict.fromkeys(ENCODERS, "BertModel"), "not an encoder"),
    ModelKind.MASKED_LM: (
        dict.fromkeys(("bert", "dependency", "span"), "BertForSyntacticPretraining"),
        "not an encoder|no masked-language-model head",
    ),
    ModelKind.SEQUENCE_CLASSIFIER: (
        dict.fromkeys(ENCODERS, "BertForSequenceClassification"),
        "not an encoder",
    ),
    ModelKind.DEPENDENCY_PARSER: ({"dependency": "BertForSyntacticPretraining"}, "train-encoder"),
    ModelKind.SPAN_PARSER: ({"span": "BertForConstituencyParsing"}, "train-parser"),
    ModelKind.CONSTITUENCY_PARSER: (
        {"span": "BertForConstituencyParsing", "set": "SETForCausalLM"},
        "train-parser",
    ),
    ModelKind.KEYPHRASE_TAGGER: ({"tagger": "KeyphraseTagger"}, "not a key-phrase tagger"),
    ModelKind.SET: ({"set": "SETForCausalLM"}, "not a SET"),
    # BERT has a causal class that loads a masked language model's weights. `check_is_causal` rejects it.
    ModelKind.CAUSAL_LM: (
        dict.fromkeys(("bert", "dependency", "span"), "BertLMHeadModel")
        | {"set": "SETForCausalLM", "gpt2": "GPT2LMHeadModel"},
        "not a causal language model",
    ),
}


@pytest.fixture(scope="module")
def checkpoint_root(tmp_path_factory):
    """A directory with one subdirectory for each of `CHECKPOINTS`."""
    root = tmp_path_factory.mktemp("checkpoints")
    for name, (model, tokenizer) in {
        "bert": (AutoModelForMaskedLM.from_config(make_tiny_config()), TOKENIZER),
        "headless": (AutoModel.from_config(make_tiny_config()), TOKENIZER),
        "dependency": (make_tiny_encoder(tasks=["ud"]), TOKENIZER),
        "span": (make_tiny_span_parser(), TOKENIZER),
        "tagger": (KeyphraseTagger.from_encoder(AutoModel.from_config(make_tiny_config())), TOKENIZER),
        "set": (backbone.make_tiny_backbone_set()[0], backbone.TOKENIZER),
        "gpt2": (make_tiny_causal_lm(), BYTE_TOKENIZER),
    }.items():
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return root


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("kind", ModelKind, ids=lambda kind: kind.name.lower())
def test_load_model_accepts_only_checkpoints_of_its_kind(kind, checkpoint, checkpoint_root):
    (class_names, message), directory = EXPECTED_RESULTS[kind], str(checkpoint_root / checkpoint)
    if checkpoint in class_names:
        model, tokenizer = load_model(directory, kind, "cpu")
        assert type(model).__name__ == class_names[checkpoint]
        assert tokenizer.name_or_path == directory
    else:
        with pytest.raises(InputError, match=message) as error:
            load_model(directory, kind, "cpu")
        assert str(error.value).startswith(f"{directory}: ")


def test_load_model_with_allow_new_head_initializes_head(checkpoint_root):
    model, _ = load_model(
        str(checkpoint_root / "dependency"), ModelKind.SPAN_PARSER, allow_new_head=True, span_labels=["S"]
    )
    assert model.config.span_labels == ["S"]
    assert not model.syntax_head.is_trained


def test_load_model_with_require_mlm_head_rejects_base_model(checkpoint_root):
    directory = str(checkpoint_root / "headless")
    load_model(directory, ModelKind.DEPENDENCY_PARSER, allow_new_head=True)
    with pytest.raises(InputError, match="no masked-language-model head"):
        load_model(directory, ModelKind.DEPENDENCY_PARSER, allow_new_head=True, require_mlm_head=True)


def test_load_model_with_untrained_head_raises(checkpoint_root, tmp_path):
    BertForSyntacticPretraining.from_pretrained(checkpoint_root / "bert").save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no trained syntax heads"):
        load_model(str(tmp_path), ModelKind.DEPENDENCY_PARSER)


@pytest.mark.parametrize(
    ("checkpoint", "kind", "key"),
    [
        ("bert", ModelKind.MASKED_LM, "bert.encoder.layer.0.output.dense.weight"),
        ("tagger", ModelKind.KEYPHRASE_TAGGER, "classifier.output.weight"),
        ("set", ModelKind.SET, "lm_head.kinds.weight"),
    ],
)
def test_load_model_with_missing_weight_raises(checkpoint, kind, key, checkpoint_root, tmp_path):
    directory = shutil.copytree(checkpoint_root / checkpoint, tmp_path / "model")
    weights = load_file(checkpoint_root / checkpoint / "model.safetensors")
    del weights[key]
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(InputError, match=f"lacks the .*weight {key}"):
        load_model(str(directory), kind)


@pytest.mark.parametrize(("checkpoint", "kind"), [("bert", ModelKind.ENCODER), ("set", ModelKind.SET)])
def test_load_model_without_tokenizer_raises(checkpoint, kind, checkpoint_root, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    directory = shutil.copytree(checkpoint_root / checkpoint, tmp_path / "model", ignore=ignore)
    with pytest.raises(InputError, match="tokenizer"):
        load_model(str(directory), kind)


def test_load_model_with_remote_code_raises_without_running_it(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text("raise SystemExit('imported')")
    with pytest.raises(InputError, match="custom code"):
        load_model(str(tmp_path), ModelKind.CAUSAL_LM)


def test_load_model_without_config_raises(tmp_path):
    with pytest.raises(InputError, match="not a model directory"):
        load_model(str(tmp_path), ModelKind.ENCODER)


def test_load_model_with_dtype_converts_weights(checkpoint_root):
    model, _ = load_model(str(checkpoint_root / "gpt2"), ModelKind.CAUSAL_LM, "cpu", "bfloat16")
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


def test_load_model_with_invalid_device_raises(checkpoint_root):
    with pytest.raises(InputError, match="cannot use the device 'gpu'"):
        load_model(str(checkpoint_root / "gpt2"), ModelKind.CAUSAL_LM, "gpu")


def test_check_is_causal_rejects_only_bidirectional_model(checkpoint_root):
    check_is_causal(load_model(str(checkpoint_root / "gpt2"), ModelKind.CAUSAL_LM)[0])
    with pytest.raises(InputError, match="depend on later tokens"):
        check_is_causal(load_model(str(checkpoint_root / "bert"), ModelKind.CAUSAL_LM)[0])
