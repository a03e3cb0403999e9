"""Run a command and kill it, or make its writes fail. Each public function needs a process of its own."""

import os
import resource
import signal
import sys
import threading
from itertools import count

import torch

from hf_syntax.cli import main

_FILE_CHANGE_EVENTS = ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir")


def count_file_changes(command, directory, count_file):
    """Run `command`, and write to `count_file` how often it changed a file in `directory`."""
    counter = count()
    _run_with_audit_hook(command, directory, lambda: next(counter))
    count_file.write_text(str(next(counter)))


def kill_at_file_change(command, directory, change_number):
    """Run `command`, and kill it just before that change to `directory`, counted from 1."""
    counter = count(1)

    def kill_if_reached():
        if next(counter) == change_number:
            _kill_current_process()

    _run_with_audit_hook(command, directory, kill_if_reached)


def kill_after_delay(command, delay_seconds):
    """Run `command`, and kill the process after `delay_seconds`, even if the command has finished."""
    threading.Timer(delay_seconds, _kill_current_process).start()
    _run_command(command)


def run_with_full_disk(command, max_file_size, stderr_file):
    """Run `command` so that a write beyond `max_file_size` bytes fails with `OSError`, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with stderr_file.open("w") as sys.stderr:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        status = _run_command(command)
    os._exit(status)


def _kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)


def _run_command(command):
    torch.set_num_threads(1)
    return main(command)


def _run_with_audit_hook(command, directory, on_change):
    """Call `on_change` just before Python writes, moves or deletes anything in `directory`."""

    def handle_event(event, arguments):
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event not in _FILE_CHANGE_EVENTS or is_read:
            return
        # `shutil.rmtree` passes paths that are relative to a directory descriptor.
        is_relative = event == "os.remove" and arguments[1] != -1
        if is_relative or str(arguments[0]).startswith(str(directory)):
            on_change()

    sys.addaudithook(handle_event)
    return _run_command(command)
