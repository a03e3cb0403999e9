"""DataLoader workers are not forked from the trainer, so datasets and collators must be picklable."""

import pytest
from torch.testing import assert_close

from tests.support.commands import TRAINING_COMMANDS, get_training_flags, load_saved_weights
from tests.support.processes import run_python
from tests.support.tiny import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("command", TRAINING_COMMANDS)
def test_training_with_dataloader_worker_matches_main_process_loading(
    command, run_cli, tiny_bert_directory, abstracts_file, tmp_path
):
    flags = get_training_flags(command, tiny_bert_directory, abstracts_file)
    flags += ["--max_steps", 2, "--dropout", 0]
    script = ROOT / "trainers" / f"{command.replace('-', '_')}.py"
    run_python(script, *flags, "--dataloader_num_workers", 1, "--output_dir", tmp_path / "actual")
    run_cli(command, *flags, "--output_dir", tmp_path / "expected")
    assert_close(load_saved_weights(tmp_path / "actual"), load_saved_weights(tmp_path / "expected"))
