"""The packaged English SET. Only one test downloads its backbone; the others use a stand-in."""

import json
import re
from pathlib import Path

import pytest
from transformers import pipeline

from hf_syntax import Scorer, SETConfig
from hf_syntax.corpora.constituency.brackets import get_words, parse_tree
from hf_syntax.packaged import PACKAGED_MODEL
from tests.support.processes import run_python
from tests.support.scoring import NARROW_BEAM, NARROW_BEAM_FLAGS
from tests.support.tiny import ROOT

DOWNLOAD_BACKBONE = """
import sys
from huggingface_hub import hf_hub_download
for name in ("config.json", "model.safetensors"):
    hf_hub_download(sys.argv[1], name, revision=sys.argv[2])
"""


def test_packaged_model_is_small_and_pins_public_backbone():
    files = list(Path(PACKAGED_MODEL).iterdir())
    assert sum(file.stat().st_size for file in files) <= 12_000_000
    assert "README.md" in [file.name for file in files]
    backbone = SETConfig.from_pretrained(PACKAGED_MODEL).frozen_backbone
    assert re.fullmatch(r"[\w-]+/[\w.-]+@[0-9a-f]{40}", f"{backbone['name']}@{backbone['revision']}")


@pytest.mark.slow
def test_interfaces_without_model_use_packaged_model(packaged_backbone_stand_in, run_cli, tmp_path):
    (file := tmp_path / "text.txt").write_text(text := "It didn't.")
    (expected,) = Scorer.from_pretrained(PACKAGED_MODEL, **NARROW_BEAM).surprisal(text)
    assert Scorer.from_pretrained(**NARROW_BEAM).surprisal(text) == [expected]
    assert json.loads(run_cli("surprisal", file, "--json", *NARROW_BEAM_FLAGS))["total"] == pytest.approx(
        expected.total
    )
    assert [row["surprisal"] for row in pipeline("surprisal", **NARROW_BEAM)(text)] == pytest.approx(
        expected.surprisals
    )
    assert run_cli("parse", file, *NARROW_BEAM_FLAGS).strip() == expected.trees[0].tree
    assert pipeline("constituency-parsing", **NARROW_BEAM)(text) == expected.trees[0].tree
    sample = json.loads(run_cli("generate", "--count", 1, "--max_new_tokens", 9, "--json", "--seed", 0))
    assert get_words(parse_tree(sample["tree"]))


@pytest.mark.slow
def test_packaged_model_without_backbone_offline_reports_one_line(tmp_path):
    process = run_python(
        "-m", "hf_syntax.cli", "surprisal", "-", input="It left.", check=False, HF_HOME=str(tmp_path)
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert "the frozen backbone HuggingFaceTB/SmolLM2-135M does not load" in process.stderr.splitlines()[-1]


@pytest.mark.slow
def test_packaged_model_with_real_backbone_matches_readme():
    backbone = SETConfig.from_pretrained(PACKAGED_MODEL).frozen_backbone
    online = {"HF_HUB_OFFLINE": "0", "HF_HUB_ETAG_TIMEOUT": "60"}
    if run_python(
        "-c", DOWNLOAD_BACKBONE, backbone["name"], backbone["revision"], check=False, **online
    ).returncode:
        pytest.skip(f"{backbone['name']} cannot be downloaded")
    readme = (ROOT / "README.md").read_text("utf-8")
    sentence = re.search(r'echo "(.*)" \| hf-syntax surprisal - ', readme)[1]
    actual = json.loads(run_python("-m", "hf_syntax.cli", "surprisal", "-", "--json", input=sentence).stdout)
    expected = re.findall(r"^1\s+\d+\s+(\S+)\s+([\d.]+)$", readme, re.MULTILINE)
    assert actual["words"] == [word for word, _ in expected]
    assert actual["surprisals"] == pytest.approx([float(value) for _, value in expected], abs=0.01)
    assert actual["tree"] in readme
