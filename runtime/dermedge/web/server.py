"""Plain HTTP on loopback, and on any other address only TLS with a login."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cheroot.wsgi import Server
from flask import Flask

from dermedge.errors import ConfigError
from dermedge.web.config import WebConfig, address
from dermedge.web.credentials import Credentials
from dermedge.web.guard import protect

log = logging.getLogger(__name__)


@contextmanager
def serving(app: Flask, port: int, config: WebConfig, state: Path, threads: int = 4) -> Iterator[int]:
    """Gives the port on loopback, which for 0 is any free one."""
    servers = {"port": Server(("127.0.0.1", port), app, threads, request_queue_size=64)}
    names: list[str] = []
    if config.listen:
        servers["web.listen"] = Server(address(config.listen), app, threads, request_queue_size=64)
        names = _secure(servers["web.listen"], config, Credentials(state))
    protect(app, config, state, names)
    with ExitStack() as stack:
        for key, server in servers.items():
            server.max_request_header_size = 65_536
            try:
                server.prepare()
            except OSError as error:
                where = port if key == "port" else f"{config.listen} as an address of this machine"
                raise ConfigError(f"{key}: cannot listen on {where}; is it in use?") from error
            stack.callback(server.stop)
            threading.Thread(target=server.serve, daemon=True).start()
        if config.listen:
            log.info("listening on https://%s, with a login", config.listen)
        yield int(servers["port"].bind_addr[1])


def _secure(server: Server, config: WebConfig, credentials: Credentials) -> list[str]:
    """Give it TLS, and return the names in its certificate."""
    from cheroot.ssl.builtin import BuiltinSSLAdapter

    from dermedge import certificates

    if not credentials.hashed("password"):
        raise ConfigError("web.listen needs a password and a certificate; the command `listen` sets up both")
    certificate, key = (
        (config.cert_file, config.key_file or config.cert_file)
        if config.cert_file
        else (credentials.certificate, credentials.key)
    )
    try:
        server.ssl_adapter = BuiltinSSLAdapter(str(certificate), str(key))
    except OSError as error:
        raise ConfigError(f"web.listen: cannot use {certificate} with {key}: {error}") from error
    return certificates.names(certificates.read(certificate))
