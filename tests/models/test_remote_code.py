"""A saved SET loads with hf-syntax, and as remote code in a process that cannot import hf-syntax."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_syntax import SETForCausalLM, SETModel, TreeActionTokenizer
from hf_syntax.models import set as set_package
from tests.support import backbone, frozen
from tests.support.hub import get_hub_environment, serve_mock_hub
from tests.support.processes import run_python
from tests.support.set_models import make_tiny_set
from tests.support.tiny import TREES

PUSH_WITH_EACH_METHOD = """
import sys
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer
from hf_syntax.cli import main

assert constants.ENDPOINT.startswith("http://127.0.0.1:")
model_directory, trees, output_directory = sys.argv[1:]
assert main(["push", model_directory, "me/command"]) == 0
AutoModelForCausalLM.from_pretrained("me/command").push_to_hub("me/model")
AutoTokenizer.from_pretrained("me/command").push_to_hub("me/model")
flags = ["--train", trees, "--hidden_size", "8", "--max_steps", "1", "--output_dir", output_directory]
assert main(["train-lm", *flags, "--push_to_hub", "--hub_model_id", "me/trainer"]) == 0
"""
PUSH_FROZEN_SET = """
import sys
from hf_syntax.cli import main

backbone_directory, local_set_directory, trees, output_directory = sys.argv[1:]
assert main(["push", local_set_directory, "me/local"]) == 1
flags = ["--freeze_backbone", "--train", trees, "--hidden_size", "8", "--max_steps", "1"]
flags += ["--output_dir", output_directory, "--push_to_hub", "--hub_model_id", "me/frozen"]
assert main(["train-lm", *flags, "--from_pretrained", backbone_directory]) == 1
assert main(["push", backbone_directory, "me/backbone"]) == 0
assert main(["train-lm", *flags, "--from_pretrained", "me/backbone"]) == 0
"""
GENERATE_WITHOUT_HF_SYNTAX = """
import json, sys
sys.modules["hf_syntax"] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

copy_directory, *names = sys.argv[1:]
results = []
for name in (*names, copy_directory):
    model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    output_ids = model.generate(num_beams=2, max_new_tokens=20)
    hidden_states = AutoModel.from_pretrained(name, trust_remote_code=True)(output_ids).last_hidden_state
    results.append([output_ids.tolist(), hidden_states.tolist(), tokenizer("(S <s> é").input_ids])
    if name == names[0]:
        model.save_pretrained(copy_directory)
        tokenizer.save_pretrained(copy_directory)
generator = pipeline("text-generation", names[0], trust_remote_code=True)
text = generator("", max_new_tokens=20)[0]["generated_text"]
print(json.dumps([results, text]))
"""
FORWARD_WITHOUT_HF_SYNTAX = """
import json, sys
sys.modules["hf_syntax"] = None
import torch, transformers

outputs = []
for auto_class_name, directory, input_ids in json.loads(sys.argv[1]):
    model = getattr(transformers, auto_class_name).from_pretrained(directory, trust_remote_code=True)
    outputs.append(model(torch.tensor(input_ids))[0].tolist())
print(json.dumps(outputs))
"""


@pytest.mark.parametrize("model_class", [SETModel, SETForCausalLM])
def test_saved_code_has_no_card_upload_or_cpu_kernel_code(model_class, tmp_path):
    model_class(make_tiny_set().config).save_pretrained(tmp_path)
    sources = {path.name: path.read_text("utf-8") for path in tmp_path.glob("*.py")}
    auto_map = json.loads((tmp_path / "config.json").read_bytes())["auto_map"]
    assert ("AutoModelForCausalLM" in auto_map) == (model_class is SETForCausalLM)
    assert {"AutoConfig", "AutoModel"} <= auto_map.keys()
    assert {f"{reference.partition('.')[0]}.py" for reference in auto_map.values()} <= sources.keys()
    for name, source in sources.items():
        assert source == Path(set_package.__file__).with_name(name).read_text("utf-8")
        terms = ("model_card", "ModelCard", "HfApi", "push_to_hub", "mkldnn", "cpu_kernels")
        assert [term for term in terms if term in source] == [], name


@pytest.mark.slow
def test_saved_model_without_hf_syntax_gives_equal_outputs(tmp_path):
    jobs, expected_outputs = [], []
    frozen_model, frozen_tokenizer = frozen.make_tiny_frozen_set()
    for model, input_ids in (
        (make_tiny_set(), [[1, 14, 8, 15, 9, 18, 17]]),
        (backbone.make_tiny_backbone_set()[0], [backbone.TOKENIZER.encode_tree(backbone.SAMPLE_TREES[0])]),
        (frozen_model, [frozen_tokenizer.encode_tree(frozen.TREES[0])]),
    ):
        for auto_class_name, saved_model in (("AutoModelForCausalLM", model), ("AutoModel", model.model)):
            saved_model.save_pretrained(directory := tmp_path / f"model_{len(jobs)}")
            jobs.append((auto_class_name, str(directory), input_ids))
            expected_outputs.append(saved_model(torch.tensor(input_ids))[0])
    result = run_python("-c", FORWARD_WITHOUT_HF_SYNTAX, json.dumps(jobs), HF_HOME=str(tmp_path / "cache"))
    assert_close(list(map(torch.tensor, json.loads(result.stdout))), expected_outputs)


@pytest.mark.slow
def test_auto_classes_return_hf_syntax_classes(trained_set_directory):
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        trained_set_directory, output_loading_info=True
    )
    base_model, base_loading_info = AutoModel.from_pretrained(trained_set_directory, output_loading_info=True)
    assert (type(model), type(base_model)) == (SETForCausalLM, SETModel)
    assert not any(loading_info.values())
    assert not any(base_loading_info.values())
    assert type(AutoTokenizer.from_pretrained(trained_set_directory)) is TreeActionTokenizer
    assert_close(base_model.state_dict(), model.model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", ["hf_syntax", "hf_syntax.models.set.transitions", "hf_syntax.tokenization.trees"]
)
def test_import_of_any_module_registers_auto_classes(module, trained_set_directory):
    code = f"import {module}, sys, transformers\n"
    code += "print(type(transformers.AutoModel.from_pretrained(sys.argv[1])))"
    assert "hf_syntax.models.language_model.SETModel" in run_python("-c", code, trained_set_directory).stdout


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["trained_set_directory", "trained_backbone_set_directory"])
def test_pushed_set_retains_card_and_loads_without_hf_syntax(fixture_name, request, tmp_path):
    source_directory = request.getfixturevalue(fixture_name)
    directory = shutil.copytree(source_directory, tmp_path / "model")
    (directory / "private.py").write_text("KEY = 'not for the Hub'")
    with serve_mock_hub() as hub:
        environment = get_hub_environment(hub, tmp_path)
        run_python("-c", PUSH_WITH_EACH_METHOD, directory, TREES, tmp_path / "run", **environment)
        names = (directory, "me/command", "me/model")
        process = run_python("-c", GENERATE_WITHOUT_HF_SYNTAX, tmp_path / "copy", *names, **environment)
    results, generated_text = json.loads(process.stdout)

    model = AutoModelForCausalLM.from_pretrained(directory)
    expected_ids = model.generate(num_beams=2, max_new_tokens=20)
    assert len(results) == len(names) + 1
    for output_ids, hidden_states, text_ids in results:
        assert output_ids == expected_ids.tolist()
        assert text_ids == AutoTokenizer.from_pretrained(directory)("(S <s> é").input_ids
        assert_close(torch.tensor(hidden_states), model.model(expected_ids).last_hidden_state)
    assert generated_text.strip().startswith("(") and generated_text.endswith(")")
    assert hub.repos.keys() == {"me/command", "me/model", "me/trainer"}
    for repo_id in ("me/command", "me/model"):
        assert hub.repos[repo_id]["README.md"] == (source_directory / "README.md").read_bytes()
    for files in hub.repos.values():
        assert files.keys() == {path.name for path in source_directory.iterdir() if path.is_file()}
        assert not any(str(tmp_path.parent).encode() in content for content in files.values())


@pytest.mark.slow
def test_pushed_frozen_set_pins_backbone_and_loads_without_hf_syntax(
    tiny_gpt2_directory, trained_frozen_set_directory, tmp_path
):
    with serve_mock_hub() as hub:
        environment = get_hub_environment(hub, tmp_path)
        arguments = (tiny_gpt2_directory, trained_frozen_set_directory, TREES, tmp_path / "run")
        assert "is a local directory" in run_python("-c", PUSH_FROZEN_SET, *arguments, **environment).stderr
        process = run_python(
            "-c", GENERATE_WITHOUT_HF_SYNTAX, tmp_path / "copy", tmp_path / "run", "me/frozen", **environment
        )
    (local, pushed, copy), generated_text = json.loads(process.stdout)
    assert local == pushed == copy
    assert ")" in generated_text
    assert hub.repos.keys() == {"me/backbone", "me/frozen"}
    settings = json.loads(hub.repos["me/frozen"]["config.json"])["frozen_backbone"]
    assert settings["name"] == "me/backbone"
    assert re.fullmatch("[0-9a-f]{40}", settings["revision"])
    assert b"base_model: me/backbone" in hub.repos["me/frozen"]["README.md"]
