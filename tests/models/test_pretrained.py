import json
import os
import pickle
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel

from hf_syntax import BertForSyntacticPretraining, KeyphraseTagger, SETForCausalLM
from hf_syntax.models.pretrained import PickledWeightsError, require_safetensors
from tests.support.set_models import make_tiny_set
from tests.support.tiny import DEVICES, make_tiny_config, make_tiny_encoder

CARD = "---\nlicense: mit\n---\nThe scores of these weights.\n"
CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
INPUT_IDS = torch.tensor([[1, 14, 8, 9, 17]])
MODEL_FACTORIES = {
    "set": make_tiny_set,
    "encoder": lambda: make_tiny_encoder(tasks=["ud"]),
    "tagger": lambda: KeyphraseTagger.from_encoder(AutoModel.from_config(make_tiny_config())),
}


@pytest.fixture(scope="module", params=MODEL_FACTORIES)
def checkpoint(request, tmp_path_factory):
    """The class of a model, and a directory that contains the model and `CARD`."""
    model, directory = MODEL_FACTORIES[request.param](), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(directory)
    (directory / "README.md").write_text(CARD)
    return type(model), directory


@pytest.fixture
def model(checkpoint):
    model_class, directory = checkpoint
    return model_class.from_pretrained(directory)


def compute_loss(model):
    if isinstance(model, KeyphraseTagger):
        return model([torch.rand(4, 3, 3, model.classifier.channels)], torch.ones(4)).loss
    return model(INPUT_IDS, labels=INPUT_IDS).loss


def test_save_pretrained_with_unchanged_weights_writes_card(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == CARD


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_model_card_after_dtype_conversion_is_retained(model, dtype):
    assert model.to(dtype).model_card == CARD
    assert model.float().model_card == CARD


@pytest.mark.parametrize("device", DEVICES)
def test_model_card_after_device_move_is_retained(model, device):
    assert model.to(device).model_card == CARD
    assert model.cpu().model_card == CARD


def test_model_card_after_optimizer_step_is_dropped(model, tmp_path):
    compute_loss(model.train()).backward()
    assert model.model_card == CARD
    torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0).step()
    assert model.model_card is None
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "README.md").exists()


@pytest.mark.parametrize(("method_name", "expected"), [("merge_and_unload", None), ("unload", CARD)])
def test_model_card_after_lora_is_dropped_only_by_merge(model, method_name, expected):
    peft_model = get_peft_model(model, LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    assert model.model_card is None
    assert getattr(peft_model, method_name)().model_card == expected


@pytest.mark.parametrize(
    "copy_model", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_model_card_of_copy_is_independent(model, copy_model):
    copied_model = copy_model(model)
    assert copied_model.model_card == CARD
    next(copied_model.parameters()).data += 1
    assert (copied_model.model_card, model.model_card) == (None, CARD)


def test_model_card_stores_at_most_16_values_per_parameter(model):
    # Reading all weights would make loading a memory-mapped checkpoint slow.
    sample_sizes = [sample.untyped_storage().nbytes() // 4 for sample in model._card_weight_samples]
    assert len(sample_sizes) == len(list(model.parameters()))
    assert max(sample_sizes) == 16


def test_from_pretrained_with_new_head_drops_card(tmp_path):
    AutoModel.from_config(make_tiny_config()).save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text(CARD)
    assert BertForSyntacticPretraining.from_pretrained(tmp_path).model_card is None


@pytest.mark.parametrize("subfolder", ["", "best"])
def test_from_pretrained_with_only_pickled_weights_raises(subfolder, tmp_path):
    make_tiny_set().save_pretrained(directory := tmp_path / subfolder)
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(PickledWeightsError, match="its weights are a pickle"):
        SETForCausalLM.from_pretrained(tmp_path, subfolder=subfolder)


@pytest.mark.parametrize("file_names", [(), ("model.safetensors", "pytorch_model.bin")])
def test_require_safetensors_with_unrelated_error_reraises_it(file_names, tmp_path):
    for name in file_names:
        (tmp_path / name).touch()
    with pytest.raises(PermissionError), require_safetensors(tmp_path):
        raise PermissionError("model.safetensors")


@pytest.mark.parametrize("initial_value", [None, "0"])
def test_require_safetensors_disables_conversion_only_inside_context(initial_value, monkeypatch, tmp_path):
    monkeypatch.delenv(CONVERSION_VARIABLE, raising=False)
    if initial_value:
        monkeypatch.setenv(CONVERSION_VARIABLE, initial_value)
    with require_safetensors(tmp_path):
        assert os.environ[CONVERSION_VARIABLE] == "1"
    assert os.environ.get(CONVERSION_VARIABLE) == initial_value


def test_from_pretrained_with_pickled_adapter_raises(tmp_path):
    model = make_tiny_encoder(tasks=["ud"])
    model.save_pretrained(tmp_path)
    peft_model = get_peft_model(model, LoraConfig(r=2, target_modules=["query"]))
    peft_model.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(PickledWeightsError):
        BertForSyntacticPretraining.from_pretrained(tmp_path)
    peft_model.save_pretrained(tmp_path)  # The pickle remains, but transformers prefers this file.
    BertForSyntacticPretraining.from_pretrained(tmp_path)


def test_from_pretrained_with_config_that_selects_pickle_raises(tmp_path):
    make_tiny_set().save_pretrained(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "adapter_model.bin")
    SETForCausalLM.from_pretrained(tmp_path)  # Nothing refers to the pickle yet.
    config = json.loads((tmp_path / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "adapter_model.bin"}))
    with pytest.raises(PickledWeightsError):
        SETForCausalLM.from_pretrained(tmp_path)


def test_from_pretrained_with_non_utf8_readme_loads_without_card(tmp_path):
    make_tiny_set().save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("Modèle", encoding="latin-1")
    assert SETForCausalLM.from_pretrained(tmp_path).model_card is None
