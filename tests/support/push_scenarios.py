"""Scenarios that push to and load from the mock Hub, for tests/publishing/test_uploads.py.

`huggingface_hub` reads `HF_ENDPOINT` on import, so they run in a child process, as a script. It prints a
JSON object that maps each scenario's name to its error message, or to null.
"""

import io
import json
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_syntax import BertForSyntacticPretraining, Scorer
from hf_syntax.cli import main

from .tiny import SAMPLE, make_tiny_encoder
from .training import make_trainer

HUB_TOKEN = "hf_not_for_the_hub"
HUB_STRATEGIES = ("end", "every_save", "checkpoint", "all_checkpoints")
USER_FILES = (".env", "corpus.txt", "vocab.txt", "logs/run.log", "model_old.safetensors", "word2vec.model")
# Remote code modules that get the prefix `old_`, as if another version of hf-syntax had saved the model.
RENAMED_MODULES = ("cache", "modeling_set")


def write_user_files(directory):
    for name in USER_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("private")
    return directory


def run_or_raise(*arguments):
    """Run `hf-syntax`, and raise `RuntimeError` with its error message if it fails."""
    with redirect_stderr(io.StringIO()) as stderr:
        if main(list(map(str, arguments))):
            raise RuntimeError(stderr.getvalue().splitlines()[-1])


def train_with_hub_strategy(root, strategy):
    options = {"push_to_hub": True, "hub_token": HUB_TOKEN, "hub_model_id": f"me/{strategy}"}
    options |= {"hub_strategy": strategy, "hub_always_push": True, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(write_user_files(root / strategy), **options)
    trainer.train()
    trainer.push_to_hub()


def train_next_to_user_files(root, bert_directory):
    flags = ("--model", bert_directory, "--train", SAMPLE, "--max_steps", 1)
    flags += ("--push_to_hub", "--hub_model_id", "me/command")
    run_or_raise("train-encoder", *flags, "--output_dir", write_user_files(root / "command"))


def push_next_to_user_files(root, encoder_directory):
    run_or_raise("push", write_user_files(shutil.copytree(encoder_directory, root / "push")), "me/push")


def push_adapter(root, encoder_directory):
    base_model = BertForSyntacticPretraining.from_pretrained(encoder_directory)
    get_peft_model(base_model, LoraConfig(target_modules=["query"])).save_pretrained(root / "adapter")
    run_or_raise("push", root / "adapter", "me/adapter")


def push_adapter_then_merged_model(root):
    for merge_lora in (False, True):
        model = get_peft_model(make_tiny_encoder(), LoraConfig(target_modules=["query"]))
        make_trainer(root / "lora", model, merge_lora=merge_lora, hub_model_id="me/merged").push_to_hub()


def push_renamed_code(root, set_directory):
    ignore_checkpoints = shutil.ignore_patterns("checkpoint-*")
    directory = shutil.copytree(set_directory, root / "renamed", ignore=ignore_checkpoints)
    for module in RENAMED_MODULES:
        (directory / f"{module}.py").rename(directory / f"old_{module}.py")
        for file in (*directory.glob("*.py"), directory / "config.json"):
            text = file.read_text().replace(f".{module} ", f".old_{module} ")  # In imports.
            file.write_text(text.replace(f'"{module}.', f'"old_{module}.'))  # In `auto_map`.
    for repo_id in ("me/old-code", "me/new-code"):
        run_or_raise("push", directory, repo_id)
    model = AutoModelForCausalLM.from_pretrained(directory)
    model.push_to_hub("me/new-code")
    model.save_pretrained(directory)


def load_without_conversion(load_model, *args, **kwargs):
    """Fail if transformers tries to convert a pickle, which would open a pull request on the Hub."""
    with mock.patch("transformers.modeling_utils.auto_conversion", side_effect=AssertionError("converted")):
        load_model(*args, **kwargs)


def load_revision(root):
    Scorer.from_pretrained("me/gpt2", revision="v1", cache_dir=root / "cache").surprisal("Go on")


def build_scenarios(root, encoder_directory, bert_directory, set_directory):
    """Return the scenarios by name, as functions without arguments. They write only under `root`."""
    (text_file := root / "a.txt").write_text("Go on")

    def push_as_private(component):
        component.push_to_hub("me/public", private=True)

    return {
        **{f"strategy {name}": partial(train_with_hub_strategy, root, name) for name in HUB_STRATEGIES},
        "training command": partial(train_next_to_user_files, root, bert_directory),
        "push command": partial(push_next_to_user_files, root, encoder_directory),
        "adapter": partial(push_adapter, root, encoder_directory),
        "merged": partial(push_adapter_then_merged_model, root),
        "renamed code": partial(push_renamed_code, root, set_directory),
        "new private": partial(run_or_raise, "push", encoder_directory, "me/private", "--private"),
        "public command": partial(run_or_raise, "push", encoder_directory, "me/public", "--private"),
        "public model": lambda: push_as_private(make_tiny_encoder()),
        "public tokenizer": lambda: push_as_private(AutoTokenizer.from_pretrained(set_directory)),
        "public pipeline": lambda: push_as_private(pipeline("dependency-parsing", str(encoder_directory))),
        "public trainer": partial(
            make_trainer, root / "public", push_to_hub=True, hub_model_id="me/public", hub_private_repo=True
        ),
        "pickle command": partial(
            load_without_conversion, run_or_raise, "surprisal", "--model", "me/pickle", text_file
        ),
        "pickle class": partial(
            load_without_conversion, BertForSyntacticPretraining.from_pretrained, "me/bert-pickle"
        ),
        "pickle pipeline": partial(load_without_conversion, pipeline, "surprisal", model="me/pickle"),
        "revision": partial(load_revision, root),
    }


def get_error_message(run_scenario):
    try:
        with redirect_stdout(sys.stderr):
            run_scenario()
    except Exception as error:
        return str(error)
    return None


if __name__ == "__main__":
    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    scenarios = build_scenarios(*map(Path, sys.argv[1:]))
    print(json.dumps({name: get_error_message(scenario) for name, scenario in scenarios.items()}))
