"""One certificate for HTTP and gRPC, which can be renewed while they serve."""

import ssl
from pathlib import Path
from typing import NoReturn

import grpc


class TlsError(Exception):
    """The message says what to change."""


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        self._chain, self._key = chain, key
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.load()

    def load(self) -> None:
        """New connections get what the files now hold. If that cannot be used, they get what they did."""
        pair = _read("--tls-key", self._key, b"PRIVATE KEY"), _read("--tls-cert", self._chain, b"CERTIFICATE")
        # A failed load spoils its context, so it is tried on another first.
        for context in (ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), self.context):
            try:
                context.load_cert_chain(self._chain, self._key, password=self._refuse_passphrase)
            except OSError as error:
                reason = getattr(error, "reason", None) or "one is not valid PEM"
                if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                    reason = "the key is not the first certificate's; the server's own must come before its issuers'"
                raise TlsError(f"Cannot serve TLS with {self._chain} and {self._key}: {reason}.") from None
        self._for_grpc = grpc.ssl_server_certificate_configuration([pair])

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._for_grpc, lambda: self._for_grpc)

    def _refuse_passphrase(self) -> NoReturn:
        raise TlsError(f"--tls-key: {self._key} has a passphrase. Write a copy without, with `openssl pkey`.")


def _read(option: str, path: Path, kind: bytes) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise TlsError(f"{option}: cannot read {path}: {error.strerror}.") from None
    if kind + b"-----" not in content:
        raise TlsError(f"{option}: {path} holds no {kind.decode().lower()} in PEM form, which begins -----BEGIN.")
    return content
