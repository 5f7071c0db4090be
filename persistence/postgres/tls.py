"""Turns what a URL asks of security into what the driver can give, or refuses it by name."""

import os
import ssl

from ...workflow.errors import StoreError

# Each of these parameters, with the values that demand nothing of the driver, and its variable in libpq.
_BEYOND_THE_DRIVER = {
    "gssencmode": (("disable", "prefer"), "PGGSSENCMODE"),
    "require_auth": ((), "PGREQUIREAUTH"),
    "requirepeer": ((), "PGREQUIREPEER"),
    "sslcertmode": (("allow",), "PGSSLCERTMODE"),
    "sslcrldir": ((), "PGSSLCRLDIR"),
}

_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
"""Other drivers' words for an `sslmode`."""


def settle_security(parameters: dict[str, str], *, over_tcp: bool) -> tuple[bool, str]:
    """Rewrites the parameters. Says whether the driver must load the system's authorities by itself, and
    why the server's certificate is checked."""
    for name, (harmless, variable) in _BEYOND_THE_DRIVER.items():
        source = f"the PostgreSQL URL's {name}" if name in parameters else variable
        if parameters.pop(name, os.environ.get(variable, "")) not in ("", *harmless):
            raise StoreError(
                f"{source} asks for protection that the driver cannot give: use sslmode=verify-full instead"
            )
    if parameters.pop("requiressl", "0") == "1":
        parameters.setdefault("ssl", "require")
    if (asked := parameters.pop("ssl", None)) is not None:
        parameters.setdefault("sslmode", asked)
    if (mode := parameters.get("sslmode")) is not None:
        parameters["sslmode"] = _MODES.get(mode.lower(), mode)

    binding = parameters.pop("channel_binding", os.environ.get("PGCHANNELBINDING") or "prefer")
    if binding not in ("disable", "prefer", "require"):
        raise StoreError("channel_binding takes disable, prefer or require")
    roots = parameters.get("sslrootcert", os.environ.get("PGSSLROOTCERT"))
    why = "sslmode asks for the server's certificate to be checked"
    if binding == "require":
        # Channel binding shows that nobody stands between us and the server. The driver has none, so the
        # server's certificate and name must show it.
        if parameters.get("sslmode") == "disable" or not over_tcp:
            raise StoreError("channel_binding=require needs TLS: name a host, and leave out sslmode=disable")
        why = "channel_binding=require is met by checking the server's certificate"
    if binding == "require" or roots == "system":
        parameters["sslmode"] = "verify-full"
    if parameters.get("sslmode") == "verify-full" and not roots:
        roots = None if os.path.exists(os.path.expanduser("~/.postgresql/root.crt")) else "system"
    if roots != "system":
        return False, why
    if bundle := ssl.get_default_verify_paths().cafile:
        parameters["sslrootcert"] = bundle
        return False, why
    # The driver can find authorities that are not in one file, but it then ignores these.
    for name in ("sslcert", "sslcrl", "ssl_min_protocol_version", "ssl_max_protocol_version"):
        if name in parameters:
            raise StoreError(f"on this system, {name} needs sslrootcert= to name a file of authorities")
    return True, why
