"""The servers under test: found at a URL, or started from a command line and stopped again."""

import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psutil

from mlx_weft.bench.client import BenchError, Client

START_SECONDS = 1800  # a first start may download and compile
STOP_SECONDS = 15


@dataclass(frozen=True)
class Target:
    name: str
    where: str  # a URL, or a command line with {port} in it

    @property
    def is_url(self) -> bool:
        return self.where.startswith(("http://", "https://"))

    @classmethod
    def parse(cls, text: str) -> Self:
        named = re.fullmatch(r"([\w.+-]+)=(.+)", text, re.DOTALL)
        target = cls(named[1], named[2]) if named else cls(urlsplit(text).netloc, text)
        if not (target.is_url or (named and "{port}" in target.where)):
            raise BenchError(
                f"{text!r} names no server. Give a URL, NAME=URL, or NAME='COMMAND' with {{port}} "
                "where the command takes its port."
            )
        return target


class Process:
    """A server that the benchmark runs on a free loopback port, with all that it starts."""

    def __init__(self, command: str, log: Path) -> None:
        port = _free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.peak_bytes = 0
        self._log = log
        self._started = time.perf_counter()
        try:
            arguments = shlex.split(command.replace("{port}", str(port)))
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise BenchError(f"Cannot run {command!r}: {error}.") from error
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch_memory, daemon=True)
        self._watcher.start()

    def wait_until_ready(self) -> float:
        """The seconds from its start until `/health` answers."""
        client = Client(self.url)
        while not client.is_ready():
            if (code := self._process.poll()) is not None:
                raise BenchError(f"It exited with code {code} before it was ready: {self._log}.")
            if time.perf_counter() - self._started > START_SECONDS:
                raise BenchError(f"It was not ready within {START_SECONDS} s: {self._log}.")
            time.sleep(0.05)
        return time.perf_counter() - self._started

    def close(self) -> None:
        self._stopping.set()
        self._watcher.join()
        self._signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        self._signal(signal.SIGKILL)  # a worker left behind would slow the next server
        self._process.wait()

    def _signal(self, number: int) -> None:
        # macOS says PermissionError for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _watch_memory(self) -> None:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            while not self._stopping.is_set():
                tree = [root, *root.children(recursive=True)]  # slow, so not at every sample
                for _ in range(40):
                    self.peak_bytes = max(self.peak_bytes, sum(map(_resident_bytes, tree)))
                    if self._stopping.wait(0.05):
                        break


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
