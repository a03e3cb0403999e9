import json
import shutil

import pytest

from hf_syntax import load_trees


@pytest.mark.slow
def test_generate_with_seed_prints_reproducible_loadable_trees(run_cli, trained_set_directory, tmp_path):
    command = ("generate", "--model", trained_set_directory, "-n", 140, "--max_new_tokens", 40, "--seed")
    output = run_cli(*command, 1)
    assert run_cli(*command, 1) == output
    assert run_cli(*command, 2) != output

    texts, trees = zip(*(line.split("\t") for line in output.split("\n")[:-1]), strict=True)
    assert len(trees) == 140
    assert len(set(trees)) > 100
    (tmp_path / "trees").write_text("\n".join(trees), encoding="utf-8")
    reloaded_words = load_trees(tmp_path / "trees", has_tags=False)["words"]
    assert tuple(map(" ".join, reloaded_words)) == texts


def test_generate_with_beams_continues_prompt(run_cli, trained_set_directory):
    flags = ("--prompt", "(S (NP The Größe) (VP", "--beams", 3, "-n", 2, "--max_new_tokens", 20, "--json")
    output = run_cli("generate", "--model", trained_set_directory, *flags)
    first, second = map(json.loads, output.splitlines())
    assert first != second
    for sample in (first, second):
        assert sample["tree"].startswith("(S (NP The Größe) (VP ")
        assert sample["text"].startswith("The Größe ")


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (("--prompt", "(S a))"), "no `(` to close"),
        (("--prompt", "(S (NP", "--max_new_tokens", 2), "at least 3 new tokens"),
        (("--temperature", 0), "temperature"),
    ],
)
def test_generate_with_invalid_option_fails(run_cli, trained_set_directory, flags, expected_message):
    assert expected_message in run_cli("generate", "--model", trained_set_directory, *flags, fails=True)


def test_generate_with_encoder_fails(run_cli, trained_encoder_directory):
    assert "a bert model" in run_cli("generate", "--model", trained_encoder_directory, fails=True)


def test_generate_without_tokenizer_files_fails(run_cli, trained_set_directory, tmp_path):
    directory = shutil.copytree(
        trained_set_directory, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    message = run_cli("generate", "--model", directory, fails=True)
    assert "tokenizer" in message.replace(str(directory), "")
