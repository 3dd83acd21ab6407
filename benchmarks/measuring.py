"""Timing a command in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    status: int
    output: str


def python(*arguments: object, folder: Path, statuses: tuple[int, ...] = (0,)) -> Run:
    # An installed package has bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, status = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        cpu = usage.ru_utime + usage.ru_stime
        run = Run(seconds, cpu, usage.ru_maxrss / 1024, status, output.read())
    if status not in statuses:
        sys.exit(f"{command} exited with {status}:\n{run.output[-3000:]}")
    return run
