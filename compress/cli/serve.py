import json
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from typer import Option

from compress.cli.common import Device, Json, Kv, LayerCast, Model, TrustRemoteCode
from compress.cli.generate import Base, Draft, DraftDevice
from compress.errors import CompressError
from compress.recipe.target import read_size
from compress.serve.assistant import Drafting
from compress.serve.opening import open_served
from compress.util.extras import require

LIBRARIES = ("starlette", "uvicorn", "llguidance", "prometheus_client")


def command(
    model: Model,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but the loopback needs --api-key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="COMPRESS_API_KEY", help="What clients must send.")
    ] = None,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Let in anyone who can reach --host.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name by which a proxy reaches the loopback address."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A web page's origin that may call the server."),
    ] = None,
    served_model_name: Annotated[
        str | None, Option(metavar="NAME", help="Default: the folder's or the Hub name.")
    ] = None,
    parallel: Annotated[
        int, Option(min=1, metavar="N", help="The most replies that are written at once.")
    ] = 8,
    max_queue: Annotated[
        int, Option(min=0, metavar="N", help="The most requests that wait. More get status 503.")
    ] = 128,
    kv_memory: Annotated[
        str | None, Option(metavar="SIZE", help="For all KV caches. Default: half of what is free.")
    ] = None,
    base: Base = None,
    draft: Draft = None,
    draft_device: DraftDevice = None,
    kv: Kv = None,
    layercast: LayerCast = False,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Serve a language model, an embedder or a reranker, with OpenAI's API."""
    for library in LIBRARIES:
        require(library, "serve", "serving")
    from compress.serve.api.app import make_app
    from compress.serve.api.guard import ANY, Guard
    from compress.serve.api.server import run_server

    if api_key is not None and not api_key.strip():
        raise CompressError("--api-key is empty: give a secret, or leave it out")
    origins = [origin.lower().rstrip("/") for origin in allow_origin or ()]
    if ANY in origins and api_key is None:
        raise CompressError("--allow-origin '*' lets in every web page: add --api-key")
    if unclear := [origin for origin in origins if origin != ANY and "://" not in origin]:
        raise CompressError(f"{unclear[0]} is no origin: write it like https://{unclear[0]}")
    try:
        memory = None if kv_memory is None else read_size(kv_memory)
    except ValueError as error:
        raise CompressError(f"--kv-memory: {error}") from None

    hosts = [name.lower() for name in (host, *(allow_host or ()))]
    if not _is_loopback(host):
        if api_key is None and not no_api_key:
            raise CompressError(f"others may reach --host {host}: add --api-key, or --no-api-key")
        hosts.append(ANY)  # They may know it by any name.

    with _listen(host, port) as listener:  # Before the model loads, so a busy port shows at once.
        served = open_served(
            model,
            base=base,
            draft=Drafting.of(draft, draft_device),
            kv=kv,
            kv_memory=memory,
            layercast=layercast,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        name = served_model_name or (Path(model).resolve().name if Path(model).is_dir() else model)
        guard = Guard(hosts, origins, api_key and api_key.strip())
        app = make_app(served, name, guard, parallel, max_queue)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        print(json.dumps({"url": url, "model": name}) if as_json else url, flush=True)
        run_server(app, listener)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise CompressError(
            f"cannot listen on {host}, port {port} ({error.strerror}): "
            "choose another --port or --host"
        ) from error
    # Connections inherit this. Without it, a short write can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
