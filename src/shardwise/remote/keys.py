"""Making every peer prove the cluster's secret. ZeroMQ delivers nothing from a peer before it has."""

import hashlib
import hmac
import os
import threading
from contextlib import suppress

import zmq
from zmq.utils import z85

SECRET_VARIABLE = "SHARDWISE_SECRET"
_SHORTEST_SECRET = 16
_RECIPE = "Make one with: python -c 'import secrets; print(secrets.token_hex())'"


class Keys:
    """TCP uses CURVE, which also encrypts. Socket files, which lie in a private folder, use a password."""

    def __init__(self, secret: str | bytes | None) -> None:
        if secret is None and (secret := os.environ.get(SECRET_VARIABLE)) is None:
            raise ValueError(f"workers and their driver need the same secret, in {SECRET_VARIABLE}. {_RECIPE}")
        if not isinstance(secret, (str, bytes)):
            raise TypeError(f"the secret must be text or bytes, not {type(secret).__name__}")
        secret = os.fsencode(secret).strip()
        if len(secret) < _SHORTEST_SECRET:
            raise ValueError(f"the secret must have at least {_SHORTEST_SECRET} characters. {_RECIPE}")
        self._server, self._client, self._password = (
            z85.encode(hashlib.blake2b(secret, digest_size=32, person=role).digest())
            for role in (b"server", b"client", b"password")
        )

    def bind(self, socket: zmq.Socket, endpoint: str) -> str:
        """Returns the endpoint, with its port. The socket's context needs a `guard` first."""
        if endpoint.startswith("ipc:"):
            socket.plain_server = True
        else:
            socket.curve_secretkey, socket.curve_server, socket.ipv6 = self._server, True, "[" in endpoint
        socket.bind(endpoint)
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, socket: zmq.Socket, endpoint: str) -> None:
        if endpoint.startswith("ipc:"):
            socket.plain_username, socket.plain_password = b"shardwise", self._password
        else:
            socket.curve_serverkey, socket.ipv6 = zmq.curve_public(self._server), "[" in endpoint
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_public(self._client), self._client
        socket.connect(endpoint)

    def guard(self, context: zmq.Context) -> None:
        """Check the peers of this context's sockets. Without this, CURVE would admit a client with any key."""
        requests = context.socket(zmq.REP)
        requests.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._answer, args=(requests,), name="shardwise-guard", daemon=True).start()

    def _answer(self, requests: zmq.Socket) -> None:
        proofs = {b"CURVE": z85.decode(zmq.curve_public(self._client)), b"PLAIN": self._password}
        with requests, suppress(zmq.ContextTerminated):
            while True:
                version, number, _, _, _, mechanism, *credentials = requests.recv_multipart()
                admitted = mechanism in proofs and hmac.compare_digest(credentials[-1], proofs[mechanism])
                requests.send_multipart([version, number, b"200" if admitted else b"400", b"", b"", b""])
