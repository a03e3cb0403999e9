"""Two CPU ranks under FSDP2 or DDP give the weights and the log of one process."""

import json

import pytest
from torch.testing import assert_close

from tests.support import retention_scenarios
from tests.support.commands import assert_identical_weights, load_saved_weights, read_card
from tests.support.processes import launch_two_ranks
from tests.support.retention_scenarios import (
    BFLOAT16_SCENARIOS,
    MEMORY_SCENARIOS,
    SCENARIOS,
    measure_state_bytes,
    run_scenario,
)

pytestmark = pytest.mark.slow

DDP_NAMES = ["pcgrad-one-row", "pcgrad-named", "pcgrad-self", "ewc-refreshed-tied", "sft"]


def launch_scenarios(directory, names, config_name):
    launch_two_ranks(retention_scenarios.__file__, directory, *names, config_name=config_name)
    return directory


@pytest.fixture(scope="module")
def fsdp_directory(tmp_path_factory):
    names = SCENARIOS | MEMORY_SCENARIOS | BFLOAT16_SCENARIOS
    return launch_scenarios(tmp_path_factory.mktemp("fsdp"), names, "fsdp.yaml")


@pytest.fixture(scope="module")
def ddp_directory(tmp_path_factory):
    return launch_scenarios(tmp_path_factory.mktemp("ddp"), DDP_NAMES, "two-processes.yaml")


def read_report(directory, rank=0):
    return json.loads((directory / f"rank-{rank}.json").read_text())


def select_retention_values(log):
    """Trainer's own `eval_loss` depends on how the evaluation set is divided."""
    return {
        (entry["step"], key): value
        for entry in log
        for key, value in entry.items()
        if key == "loss" or "replay" in key or "conflict" in key
    }


def assert_matches_one_process(directory, name, reference_directory):
    expected_values = select_retention_values(run_scenario(reference_directory, 1, **SCENARIOS[name]))
    assert any(key.endswith("initial_loss") for _, key in expected_values)
    expected = load_saved_weights(reference_directory)
    for run_name in (name, f"{name}-resumed"):
        assert_close(load_saved_weights(directory / run_name), expected, atol=1e-5, rtol=0)
        values = select_retention_values(read_report(directory)[run_name])
        assert values == pytest.approx(expected_values, abs=1e-4)
    assert not (directory / f"{name}-resumed" / "checkpoint-2").exists()


@pytest.mark.parametrize("name", SCENARIOS)
def test_fsdp_run_and_resumed_run_match_one_process(name, fsdp_directory, tmp_path):
    assert (fsdp_directory / name / "checkpoint-2" / "pytorch_model_fsdp.bin").exists()
    assert_matches_one_process(fsdp_directory, name, tmp_path)
    assert "FSDP" not in read_card(fsdp_directory / name)


@pytest.mark.parametrize("name", DDP_NAMES)
def test_ddp_run_and_resumed_run_match_one_process(name, ddp_directory, tmp_path):
    assert_matches_one_process(ddp_directory, name, tmp_path)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "none"])
def test_scenario_without_retention_differs_by_more_than_tolerance(name, fsdp_directory, tmp_path):
    run_scenario(tmp_path, 1, **SCENARIOS[name] | {"retention": "none"})
    actual, plain = load_saved_weights(fsdp_directory / name), load_saved_weights(tmp_path)
    assert max((actual[key] - plain[key]).abs().max() for key in plain) > 1e-4


@pytest.mark.parametrize("name", BFLOAT16_SCENARIOS)
def test_fsdp_bfloat16_approximates_one_process_and_resumes_exactly(name, fsdp_directory, tmp_path):
    run_scenario(tmp_path / "trained", 1, **BFLOAT16_SCENARIOS[name])
    run_scenario(tmp_path / "initial", 1, **BFLOAT16_SCENARIOS[name], learning_rate=0)
    actual, expected, initial = map(
        load_saved_weights, (fsdp_directory / name, tmp_path / "trained", tmp_path / "initial")
    )
    error, update = (
        sum((item[key] - expected[key]).square().sum() for key in expected) for item in (actual, initial)
    )
    assert error.sqrt() < 0.15 * update.sqrt()
    assert_identical_weights(load_saved_weights(fsdp_directory / f"{name}-resumed"), actual)


@pytest.mark.parametrize("name", MEMORY_SCENARIOS)
def test_fsdp_rank_holds_at_most_60_percent_of_state(name, fsdp_directory, tmp_path):
    unsharded_bytes = measure_state_bytes(tmp_path, 1, **MEMORY_SCENARIOS[name])
    for rank in range(2):
        assert 0.3 < read_report(fsdp_directory, rank)[name] / unsharded_bytes <= 0.6
