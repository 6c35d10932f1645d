"""A folder and a real Redis server, behind one interface through which to break them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

import pytest

from tests.serving import wait_until


class FolderStore:
    def __init__(self, parent):
        self.path = parent / "store"
        self.location = str(self.path)

    def names(self):
        return sorted(path.name for path in self.path.glob("*.mkd-page"))

    def get(self, name):
        return (self.path / name).read_bytes()

    def put(self, name, record):
        (self.path / name).write_bytes(record)

    def flush(self):
        for name in self.names():
            (self.path / name).unlink(missing_ok=True)

    def bytes_used(self):
        """As `du` counts, with any file that is half written."""
        if not self.path.exists():
            return 0
        sizes = [self.path.stat().st_size]
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(max(entry.stat().st_size, entry.stat().st_blocks * 512))
        return sum(sizes)

    @contextlib.contextmanager
    def on_a_small_disk(self):
        """It yields a file that fills that disk."""
        mount = subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", self.path], capture_output=True
        )
        if mount.returncode:
            pytest.skip("needs the right to mount a tmpfs")
        try:
            yield self.path / ".filler"
        finally:
            subprocess.run(["umount", "--lazy", self.path], check=True)

    @contextlib.contextmanager
    def full(self):
        with self.on_a_small_disk() as filler:
            with contextlib.suppress(OSError):
                filler.write_bytes(bytes(2 << 20))
            yield

    @contextlib.contextmanager
    def frozen(self):
        """Opening a pipe blocks, as reading a dead network disk does."""
        names = self.names()
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            os.mkfifo(self.path / name)
            os.link(self.path / name, self.path / f".{name}")
        try:
            yield
        finally:
            for name in names:
                if (self.path / name).is_fifo():
                    (self.path / name).unlink()
                os.close(os.open(self.path / f".{name}", os.O_RDWR))  # which lets a reader go
                (self.path / f".{name}").unlink()

    @contextlib.contextmanager
    def killed(self):
        self.path.rename(self.path.with_name("gone"))
        self.path.touch()  # so that it cannot be made again
        try:
            yield
        finally:
            self.path.unlink()
            shutil.rmtree(self.path.with_name("gone"))

    def close(self):
        pass


class RedisStore:
    PASSWORD = "sesame"

    def __init__(self, parent, scheme="redis"):
        self._library = pytest.importorskip(scheme)
        if not shutil.which("redis-server"):
            pytest.skip("needs redis-server")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port, self._folder = free.getsockname()[1], parent
        self.location = f"{scheme}://:{self.PASSWORD}@127.0.0.1:{self._port}"
        self.client = self._library.from_url(self.location)
        self._start()

    def _start(self):
        flags = {"port": self._port, "bind": "127.0.0.1", "requirepass": self.PASSWORD, "save": ""}
        flags |= {"dir": self._folder, "maxmemory": "4mb", "maxmemory-policy": "allkeys-lru"}
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        self._process = subprocess.Popen(["redis-server", *words], stdout=subprocess.DEVNULL)

        def answers():
            with contextlib.suppress(self._library.ConnectionError):
                return self.client.ping()

        wait_until(answers, 20)

    def names(self):
        return sorted(self.client.keys())

    def get(self, name):
        return self.client.get(name) or b""

    def put(self, name, record):
        self.client.set(name, record)

    def flush(self):
        self.client.flushall()

    def bytes_used(self):
        return self.client.info("memory")["used_memory"]

    @contextlib.contextmanager
    def full(self):
        self.client.config_set("maxmemory-policy", "noeviction", "maxmemory", "1")
        try:
            yield
        finally:
            self.client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "4mb")

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def killed(self):
        self.close()
        try:
            yield
        finally:
            self._start()

    def close(self):
        self._process.kill()
        self._process.wait()


STORES = {"folder": FolderStore, "redis": RedisStore, "valkey": lambda parent: RedisStore(parent, "valkey")}
