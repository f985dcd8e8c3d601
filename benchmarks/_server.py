"""A server process on a free loopback port."""

import contextlib
import subprocess
import sys
import time

import httpx

BINARY = {"Content-Type": "application/x-safetensors"}


@contextlib.contextmanager
def serving(*options, command=("-m", "hotloop", "serve", "--port", "0"), ready="/readyz"):
    """The process and a client of it, once it is ready."""
    arguments = [sys.executable, *command, *map(str, options)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []  # A start after a kill may log a torn write.
            while not (line := process.stderr.readline()).startswith("Serving on "):
                if not line:
                    raise RuntimeError("".join(said))
                said.append(line)
            with httpx.Client(base_url=line.split()[-1], timeout=300, trust_env=False) as client:
                for _ in range(6000):
                    if client.get(ready).is_success:
                        break
                    time.sleep(0.05)
                yield process, client
        finally:
            process.kill()
