"""How a supervisor is reached."""

import ssl

import httpx2

from reknit.protocol.tokens import is_loopback


class Untrusted(Exception):
    """The authorities to trust cannot be loaded."""


def http_client(url: str, timeout: float) -> httpx2.Client:
    """An HTTP client that trusts the system's authorities, or those that SSL_CERT_FILE or SSL_CERT_DIR names."""
    local = is_loopback(url)
    try:
        # Plain HTTP on this machine need not wait for certificates to load.
        verify = False if local and url.startswith("http://") else httpx2.create_ssl_context()
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise Untrusted(f"SSL_CERT_FILE cannot be used: {reason}") from None
    # A proxy from the environment must not see the token of a supervisor on this machine.
    return httpx2.Client(timeout=timeout, trust_env=not local, verify=verify)


def certificate_trouble(error: BaseException | None) -> str | None:
    """What to do, if a certificate is why a request failed."""
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if not isinstance(error, ssl.SSLCertVerificationError):
        return None
    reason = error.verify_message.rstrip(".")
    return f"its certificate is refused ({reason}); to trust a private authority, set SSL_CERT_FILE"
