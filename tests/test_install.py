"""The package metadata, and installation into an environment that cannot import from this checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from configparser import ConfigParser
from pathlib import Path

import pytest

from hf_syntax.utils.extras import EXTRAS
from tests.support.tiny import ROOT

SMOKE_TEST_SCRIPT = """
import sys
from pathlib import Path

import hf_syntax
from hf_syntax.cli import main
from transformers import AutoModel, pipeline

bert_directory, abstracts_file = sys.argv[1:]
package_directory = Path(hf_syntax.__file__).parent
assert package_directory.is_relative_to(sys.prefix)
treebank, trees = (str(package_directory / "corpora" / name) for name in ("sample", "sample_trees"))
for name, *flags in (
    ("encoder", "--model", bert_directory, "--train", treebank),
    ("parser", "--model", bert_directory, "--train", trees),
    ("lm", "--hidden_size", "8", "--train", trees),
    ("keyphrases", "--model", bert_directory, "--train", abstracts_file),
):
    assert main([f"train-{name}", *flags, "--max_steps", "2", "--output_dir", name]) == 0
class_names = [type(AutoModel.from_pretrained(name)).__name__ for name in ("encoder", "lm", "keyphrases")]
assert class_names == ["BertModel", "SETModel", "KeyphraseTagger"]

text = "The dog slept."
assert "3\\tslept" in pipeline("dependency-parsing", model="encoder")(text)
assert "slept" in pipeline("constituency-parsing", model="parser")(text)
assert [row["word"] for row in pipeline("surprisal", model="lm", beam=5)(text)] == text.split()
assert len(pipeline("keyphrase-extraction", model="keyphrases", threshold=0)(text)) >= 1
"""
OFFLINE_PIP_FLAGS = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run_isolated(*command, cwd):
    """Run `command` without `PYTHONPATH`, assert that it succeeds, and return its stdout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["OMP_NUM_THREADS"] = "1"
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def parse_module_names(requirements):
    """Return the module of each requirement, assuming that it is named after its distribution."""
    return {name.replace("-", "_") for name in re.findall(r"^[\w-]+", requirements, re.MULTILINE)}


def list_data_files(package_directory):
    """Return the relative paths of `py.typed`, the model card templates and the packaged model."""
    patterns = ("py.typed", "publishing/templates/**/*", "packaged/english-set/*")
    paths = [path for pattern in patterns for path in package_directory.glob(pattern)]
    return {path.relative_to(package_directory) for path in paths if "__pycache__" not in path.parts}


def test_setup_cfg_extras_match_extras_table():
    config = ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    modules_by_extra = {
        extra: parse_module_names(requirements)
        for extra, requirements in config["options.extras_require"].items()
    }
    assert modules_by_extra.pop("dev") > EXTRAS.keys() | modules_by_extra.pop("docs")
    assert modules_by_extra.pop("all") == EXTRAS.keys()
    assert {module: extra for extra, modules in modules_by_extra.items() for module in modules} == EXTRAS
    assert parse_module_names(config["options"]["install_requires"]) & EXTRAS.keys() == set()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_in_new_environment_trains_and_runs_models(
    source, tiny_bert_directory, abstracts_file, tmp_path
):
    clone_directory, venv_directory = tmp_path / "clone", tmp_path / "new environment"
    shutil.copytree(
        ROOT / "hf_syntax", clone_directory / "hf_syntax", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone_directory)

    # A .pth entry exposes the installed dependencies. Python does not process the .pth files inside such a
    # directory, so the editable install of this checkout stays invisible.
    venv.create(venv_directory)
    venv_paths = sysconfig.get_paths("venv", {"base": venv_directory})
    Path(venv_paths["purelib"], "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python, console_script = (Path(venv_paths["scripts"], name) for name in ("python", "hf-syntax"))
    if source == "wheel":
        run_isolated(sys.executable, "-m", "pip", "wheel", *OFFLINE_PIP_FLAGS, ".", cwd=clone_directory)
        (requirement,) = clone_directory.glob("*.whl")
    else:
        identity_flags = ("-c", "user.name=test", "-c", "user.email=")
        for arguments in (("init",), ("add", "."), (*identity_flags, "commit", "-m", "Add all files")):
            run_isolated("git", *arguments, cwd=clone_directory)
        requirement = f"git+{clone_directory.as_uri()}"
    run_isolated(
        python, "-m", "pip", "install", *OFFLINE_PIP_FLAGS, "--ignore-installed", requirement, cwd=tmp_path
    )
    shutil.rmtree(clone_directory)

    installed_data_files = list_data_files(Path(venv_paths["purelib"], "hf_syntax"))
    assert installed_data_files == list_data_files(ROOT / "hf_syntax") | {Path("py.typed")}

    working_directory = tmp_path / "workspace"
    working_directory.mkdir()
    run_isolated(python, "-c", SMOKE_TEST_SCRIPT, tiny_bert_directory, abstracts_file, cwd=working_directory)
    output = run_isolated(
        console_script, "generate", "--model", "lm", "--max_new_tokens", "9", cwd=working_directory
    )
    assert output.count("\t(") == 5
