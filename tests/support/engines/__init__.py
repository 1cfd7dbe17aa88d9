"""Clients for real llama.cpp, Ollama and mlx-lm, as scripts/install_engines.sh installs them."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import httpx

FOLDER = Path(os.environ.get("ENGINES", "build/engines")).resolve()


def program(engine, name):
    return FOLDER / engine / "bin" / name


def output_of(*command, **options):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(command, port, health, env=None):
    """Starts a server on this machine, and yields a client once its `health` route answers."""
    address = f"http://127.0.0.1:{port}"
    with (
        TemporaryFile() as log,
        httpx.Client(base_url=address, timeout=900, trust_env=False) as client,
    ):
        server = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log, env=env)
        try:
            while not _answers(client, health):
                assert server.poll() is None, "the server stopped before it answered"
                time.sleep(0.05)
            yield client
        except AssertionError as failure:
            log.seek(0)
            failure.add_note(log.read().decode(errors="replace")[-3000:])
            raise
        finally:
            server.terminate()
            server.wait()


def _answers(client, route):
    with suppress(httpx.TransportError):
        return client.get(route).is_success
    return False


def post(client, route, **body):
    reply = client.post(route, json=body)
    assert reply.is_success, reply.text
    return reply.json()
