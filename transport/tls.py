"""A TLS server's settings, from PEM files."""

import os
import ssl

from ..workflow.errors import InvalidInput


def tls_context(
    certificate: str | os.PathLike[str],
    key: str | os.PathLike[str] | None = None,
    client_ca: str | os.PathLike[str] | None = None,
) -> ssl.SSLContext:
    """From PEM files. The key may be in the certificate's. With `client_ca`, clients need one too."""

    def no_password() -> str:
        raise InvalidInput("the TLS key is encrypted: give one that needs no password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, no_password)
    except OSError as error:
        raise InvalidInput(
            f"cannot use {certificate} and {key or certificate} as a PEM certificate and its key: {error}"
        ) from None
    if client_ca is not None:
        try:
            context.load_verify_locations(client_ca)
        except OSError as error:
            raise InvalidInput(f"cannot use {client_ca} as PEM certificates: {error}") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
