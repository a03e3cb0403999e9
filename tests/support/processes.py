"""Run Python in child processes, alone or under `accelerate launch`."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from .tiny import ROOT

LAUNCH = ("-m", "accelerate.commands.launch")
# Distributed tests use the CPU, because a machine may have fewer GPUs than there are ranks.
LOOPBACK_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
_ACCELERATE_CONFIG_DIRECTORY = ROOT / "trainers" / "accelerate"
_TIMEOUT_SECONDS = 300


def run_python(*arguments, check=True, input=None, **environment):
    """Run the Python interpreter in a child process.

    Args:
        *arguments: The interpreter's arguments, each converted to a string.
        check: Whether to assert that the exit status is 0.
        input: The text for stdin.
        **environment: Environment variables to add.

    Returns:
        A `subprocess.CompletedProcess` whose `stdout` and `stderr` are strings.
    """
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment,
    ) as process:
        try:
            stdout, stderr = process.communicate(input, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            # Killing only a launcher would leave its ranks running.
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
            process.kill()
            raise
    assert not check or process.returncode == 0, stderr[-4000:]
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch_two_ranks(script, *arguments, config_name="two-processes.yaml"):
    """Run `script` in two processes under one launcher."""
    flags = ("--config_file", _ACCELERATE_CONFIG_DIRECTORY / config_name)
    flags += ("--main_process_port", find_free_port())
    return run_python(*LAUNCH, *flags, script, *arguments, **LOOPBACK_ENVIRONMENT)


def launch_two_nodes(script, *arguments, check=True):
    """Run `script` under two launchers, as on two machines, and return the result of each."""
    flags = ("--config_file", _ACCELERATE_CONFIG_DIRECTORY / "two-machines.yaml")
    flags += ("--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port())

    def launch_node(rank):
        launcher = (*LAUNCH, *flags, "--machine_rank", rank)
        return run_python(*launcher, script, *arguments, check=check, **LOOPBACK_ENVIRONMENT)

    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(launch_node, range(2)))


def start_forked_process(function, *arguments):
    """Start `function` in a child of a fork server, which imports the libraries once for all children."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [f"hf_syntax.workflows.{name}" for name in ("encoder", "language_model", "keyphrases")]
    )
    process = context.Process(target=function, args=arguments)
    process.start()
    return process
