"""Parsing of PostgreSQL URLs. No error repeats the URL, since it may hold a password."""

import re
import warnings
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlencode

from agentkit import UsageError
from agentkit.plugin import suggest

DEFAULT_SCHEMA = "agentkit"

_URL = re.compile(
    r"""(?P<scheme>postgres(?:ql)?)://
    (?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?
    (?P<hosts>[^@/?#]*)
    (?:/(?P<database>[^@/?#]*))?
    (?:\?(?P<query>[^#]*))?""",
    re.VERBOSE,
)
_HOST = re.compile(r"(?:\[[0-9A-Za-z:.%]+\]|[^:\[\]\s]*)(?::(?P<port>[0-9]{1,5}))?")
# The type of each number, and the most that it may be.
_NUMBER_OPTIONS = {
    "timeout": (float, 10**9),
    "pool_size": (int, 10_000),
    "capacity": (int, 10**9),
    "patience": (float, 10**9),
    "lease": (float, 10**9),
    "attempts": (int, 10**9),
}
# These are libpq's options that asyncpg also understands.
_DRIVER_OPTIONS = (
    *("host", "port", "dbname", "user", "password", "passfile", "service", "options"),
    *("application_name", "target_session_attrs", "krbsrvname", "gsslib"),
    *("sslmode", "sslcert", "sslkey", "sslrootcert", "sslcrl", "sslpassword", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
)
# Hosting providers add these to their URLs for other drivers.
_UNSUPPORTED_OPTIONS = (
    *("channel_binding", "gssencmode", "keepalives", "keepalives_idle", "keepalives_interval"),
    *("keepalives_count", "tcp_user_timeout", "connection_limit", "pool_timeout", "supa"),
)
_SERVER_ROLES = ("any", "primary", "standby", "prefer-standby", "read-write", "read-only")
_CHOICES = {
    "pgbouncer": ("true", "false"),
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "target_session_attrs": _SERVER_ROLES,
}
_FILE_OPTIONS = ("sslrootcert", "sslcert", "sslkey", "sslcrl")


@dataclass(slots=True)
class Settings:
    """A parsed URL. The store and the bus accept the same options, so one URL serves both."""

    label: str = ""
    """The URL without its user, password and options, for use in messages."""
    dsn: str = field(default="", repr=False)
    """The URL to give to asyncpg."""
    secrets: list[str] = field(default_factory=list, repr=False)
    """The passwords, which must be removed from every message."""
    tls_files: dict[str, str] = field(default_factory=dict)
    """The paths of the certificates and keys, by the option that names each."""
    use_system_certificates: bool = False
    schema: str = DEFAULT_SCHEMA
    pgbouncer: bool = False
    connect_timeout: float | None = None
    timeout: float = 15.0
    pool_size: int = 8
    capacity: int = 1024
    patience: float = 2.0
    lease: float = 10.0
    attempts: int = 5


def parse_url(url: str) -> Settings:
    """Parse a `postgresql://` or `postgres://` URL, or raise `UsageError`."""
    parts = _URL.fullmatch(url.strip())
    if parts is None or not all(map(_is_host, parts["hosts"].split(","))):
        raise _invalid_url()
    if "\0" in unquote(url):  # The server would read what follows it as another setting.
        raise UsageError("A PostgreSQL URL must not contain a NUL character (%00). Remove it.")
    options = _parse_query(parts["query"] or "")
    driver_options = {"application_name": "agentkit"}
    for name in "user", "password":
        if parts[name]:
            driver_options[name] = unquote(parts[name])
    settings = Settings()
    for name, text in options.items():
        if name in _CHOICES and text not in _CHOICES[name]:
            raise UsageError(
                f"The PostgreSQL option {name} must be one of {', '.join(_CHOICES[name])}, "
                f"but got {text!r}."
            )
        if name in _DRIVER_OPTIONS:
            driver_options[name] = text
        elif name == "ssl" and text == "true":
            driver_options.setdefault("sslmode", "require")
        else:
            _set_option(settings, name, text)

    if "port" in options:
        for each in options["port"].split(","):
            _positive_number("port", each, int, 65535)
    if driver_options.get("sslrootcert") == "system":  # asyncpg would look for a file of that name.
        settings.use_system_certificates = True
        del driver_options["sslrootcert"]
    if driver_options.get("sslmode") != "disable":
        settings.tls_files = {
            name: driver_options[name] for name in _FILE_OPTIONS if driver_options.get(name)
        }

    hosts, database = parts["hosts"], parts["database"] or ""
    if "host" in options:  # As in libpq, the option overrides the host that precedes the path.
        if port := _last_port(hosts):
            driver_options.setdefault("port", port)
        hosts = ""
    elif "port" in options and hosts and not _last_port(hosts):
        hosts += ":" + quote(options["port"])
    settings.dsn = f"postgresql://{hosts}/{database}?{urlencode(driver_options, quote_via=quote)}"
    settings.label = f"{parts['scheme']}://{hosts}/{database}"
    if "host" in options:
        settings.label += f"?host={options['host']}"
        if "port" in driver_options:
            settings.label += f"&port={driver_options['port']}"
    passwords = (driver_options.get(name) for name in ("password", "sslpassword"))
    settings.secrets = [password for password in passwords if password]
    return settings


def check_schema_name(name: str) -> str:
    """Return the name, or raise `UsageError`.

    SQL cannot take a schema's name as a parameter, so only harmless characters are allowed.
    """
    if not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", name):
        raise UsageError(
            "A PostgreSQL schema's name must have 1 to 63 letters, digits, underscores or hyphens, "
            f"and must not begin with pg_, but got {name!r}."
        )
    return name


def _is_host(text: str) -> bool:
    host = _HOST.fullmatch(text)
    return host is not None and int(host["port"] or 0) < 65536


def _last_port(hosts: str) -> str | None:
    host = _HOST.fullmatch(hosts.rpartition(",")[2])
    return host["port"] if host else None


def _parse_query(query: str) -> dict[str, str]:
    """Split the options. As in libpq, a plus sign stands for itself and not for a space."""
    options = {}
    for pair in filter(None, query.split("&")):
        name, equals, text = pair.partition("=")
        # Anything else is probably the rest of a password, which an error must not quote.
        if not equals or "@" in name or ("@" in text and name not in _DRIVER_OPTIONS):
            raise _invalid_url()
        options[unquote(name)] = unquote(text)
    return options


def _invalid_url() -> UsageError:
    return UsageError(
        "That is not a valid PostgreSQL URL. Write postgresql://user:password@host:port/database, "
        "and percent-encode any of / ? # @ & in the password."
    )


def _set_option(settings: Settings, name: str, text: str) -> None:
    if name == "schema":
        settings.schema = check_schema_name(text)
    elif name == "pgbouncer":
        settings.pgbouncer = text == "true"
    elif name == "connect_timeout":  # In libpq, 0 means that there is no separate limit.
        settings.connect_timeout = (
            None if text == "0" else _positive_number(name, text, *_NUMBER_OPTIONS["timeout"])
        )
    elif name in _NUMBER_OPTIONS:
        setattr(settings, name, _positive_number(name, text, *_NUMBER_OPTIONS[name]))
    elif name in _UNSUPPORTED_OPTIONS:
        if text not in ("disable", "prefer"):
            warnings.warn(
                f"The PostgreSQL option {name} is ignored, because asyncpg does not support it. "
                "Remove it from the URL to silence this warning.",
                stacklevel=4,
            )
    else:
        known = ["schema", "pgbouncer", "connect_timeout", *_NUMBER_OPTIONS, *_DRIVER_OPTIONS]
        raise UsageError(f"A PostgreSQL URL has no option {name!r}. {suggest(name, known)}")


def _positive_number(name: str, text: str, kind: type, maximum: int) -> float:
    try:
        number: float = kind(text)
    except ValueError:
        number = 0
    if not 0 < number <= maximum:
        what = "whole number" if kind is int else "number of seconds"
        raise UsageError(
            f"The PostgreSQL option {name} must be a positive {what} up to {maximum:,}, "
            f"but got {text!r}."
        )
    return number
