"""Makes every peer prove that it knows the cluster's secret. ZeroMQ delivers nothing from a peer until it has."""

import hashlib
import hmac
import os
import threading
from contextlib import suppress

import zmq
from zmq.utils import z85

SECRET_VARIABLE = "SHARDWISE_SECRET"
_MIN_SECRET_LENGTH = 16
_HOW_TO_MAKE_ONE = "Make one with: python -c 'import secrets; print(secrets.token_hex())'"


class Keys:
    """The credentials that are derived from the cluster's secret, which by default is read from the environment.

    TCP connections use CURVE, which also encrypts. Socket files, which lie in a private folder, use a password.
    """

    def __init__(self, secret: str | bytes | None) -> None:
        if secret is None:
            secret = os.environ.get(SECRET_VARIABLE)
        if secret is None:
            raise ValueError(f"workers and their driver need the same secret, in {SECRET_VARIABLE}. {_HOW_TO_MAKE_ONE}")
        if not isinstance(secret, (str, bytes)):
            raise TypeError(f"the secret must be text or bytes, not {type(secret).__name__}")
        secret = os.fsencode(secret).strip()
        if len(secret) < _MIN_SECRET_LENGTH:
            raise ValueError(f"the secret must have at least {_MIN_SECRET_LENGTH} characters. {_HOW_TO_MAKE_ONE}")
        self._server, self._client, self._password = (
            z85.encode(hashlib.blake2b(secret, digest_size=32, person=role).digest())
            for role in (b"server", b"client", b"password")
        )

    def bind(self, socket: zmq.Socket, endpoint: str) -> str:
        """Listen on an endpoint, and return it with its actual port. Call `guard` on the socket's context first."""
        if endpoint.startswith("ipc:"):
            socket.plain_server = True
        else:
            socket.curve_secretkey = self._server
            socket.curve_server = True
            socket.ipv6 = "[" in endpoint
        socket.bind(endpoint)
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def connect(self, socket: zmq.Socket, endpoint: str) -> None:
        """Connect to an endpoint, with the credentials that its kind needs."""
        if endpoint.startswith("ipc:"):
            socket.plain_username, socket.plain_password = b"shardwise", self._password
        else:
            socket.curve_serverkey = zmq.curve_public(self._server)
            socket.ipv6 = "[" in endpoint
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_public(self._client), self._client
        socket.connect(endpoint)

    def guard(self, context: zmq.Context) -> None:
        """Start a thread that checks the peers of this context's sockets. Without it, CURVE admits any client key."""
        requests = context.socket(zmq.REP)
        requests.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._authenticate, args=(requests,), name="shardwise-guard", daemon=True).start()

    def _authenticate(self, requests: zmq.Socket) -> None:
        """Answer ZeroMQ's requests for authentication (its ZAP protocol) until the context ends."""
        proofs = {b"CURVE": z85.decode(zmq.curve_public(self._client)), b"PLAIN": self._password}
        with requests, suppress(zmq.ContextTerminated):
            while True:
                version, number, _, _, _, mechanism, *credentials = requests.recv_multipart()
                admitted = mechanism in proofs and hmac.compare_digest(credentials[-1], proofs[mechanism])
                requests.send_multipart([version, number, b"200" if admitted else b"400", b"", b"", b""])
