"""One certificate for HTTP and gRPC, which can be renewed while they serve."""

import ssl
from pathlib import Path
from typing import NoReturn

import grpc


class TlsError(Exception):
    """The message says what to change."""


class Certificate:
    """A certificate chain and its key, read from files."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain = chain
        self._key = key
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.load()

    def check(self) -> None:
        """A failed load spoils its context, so this tries the files on another."""
        self._load_into(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))

    def load(self) -> None:
        """New connections get what the files now hold. Check them first."""
        self._for_grpc = grpc.ssl_server_certificate_configuration([self._load_into(self.context)])

    def credentials(self) -> grpc.ServerCredentials:
        """Credentials for gRPC, which follow each `load`."""
        return grpc.dynamic_ssl_server_credentials(self._for_grpc, lambda: self._for_grpc)

    def _load_into(self, context: ssl.SSLContext) -> tuple[bytes, bytes]:
        pair = _read("--tls-key", self._key, b"PRIVATE KEY"), _read("--tls-cert", self._chain, b"CERTIFICATE")
        try:
            context.load_cert_chain(self._chain, self._key, password=self._refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None) or "one is not valid PEM"
            if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                reason = "the key is not the first certificate's; the server's own must come before its issuers'"
            raise TlsError(f"Cannot serve TLS with {self._chain} and {self._key}: {reason}.") from None
        return pair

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
