"""URLs, passwords, rights, and the creation of the schema."""

import logging
import socket
import subprocess
import traceback
import uuid
from contextlib import aclosing
from urllib.parse import quote

import anyio
import pytest

from agentkit import Append, BusError, Put, StoreError, UsageError
from agentkit_postgres import PostgresBus, PostgresStore
from agentkit_postgres._schema import schema_sql
from tests.cli.conftest import cli, launcher
from tests.postgres.conftest import note, round_trip, schema_of
from tests.postgres_server import PASSWORD, USER, PostgresServer, new_schema

__all__ = ["cli", "launcher"]
ODD_PASSWORD = "s3cret @/:?#&=%+é"


@pytest.fixture
def plain_user(shared_postgres):
    """The name of a user who has no rights, and a URL for it with an unused schema."""
    name = f"user-{uuid.uuid4().hex[:8]}"
    shared_postgres.sql(f"CREATE USER \"{name}\" PASSWORD '{ODD_PASSWORD}'")
    login = f"{name}:{quote(ODD_PASSWORD, safe='')}"
    return name, new_schema(shared_postgres).replace(f"{USER}:{PASSWORD}", login)


async def failure(url):
    """Return the store's error as a traceback shows it, with anything that is chained to it."""
    async with aclosing(PostgresStore(url)) as store:
        with pytest.raises(StoreError) as raised:
            await store.commit([Put("key", 1)])
        return "".join(traceback.format_exception(raised.value)) + repr(store)


@pytest.mark.parametrize(
    "template",
    [
        "postgres://{login}@127.0.0.1:{port}/postgres?sslmode=disable&connect_timeout=10",
        "postgresql://{login}@/postgres?host={folder}&port={port}",
        "postgresql://{login}@localhost:{port}/postgres?host={folder}",
        "postgresql://{login}@{quoted_folder}:{port}/postgres?application_name=shop",
        "postgresql://127.0.0.1/postgres?port={port}&user={user}&password={password}",
        "postgresql://{login}@127.0.0.1:{port}/postgres?pgbouncer=true&channel_binding=prefer",
        "postgresql://{login}@127.0.0.1:{port}/postgres?options=-c%20search_path%3Dpublic",
    ],
)
async def test_the_usual_forms_of_a_url_work(shared_postgres, template):
    url = template.format(
        login=f"{USER}:{PASSWORD}",
        user=USER,
        password=PASSWORD,
        port=shared_postgres.port,
        folder=shared_postgres.folder,
        quoted_folder=quote(str(shared_postgres.folder), safe=""),
    )
    async with aclosing(PostgresStore(f"{url}&schema=Forms-1")) as store:
        await store.commit([Put("url", template)])
    assert (
        shared_postgres.sql("SELECT convert_from(data, 'UTF8') FROM \"Forms-1\".entries")
        == f'"{template}"'
    )


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("s3cret/x@127.0.0.1/db", "percent-encode"),
        ("s3cret#x@127.0.0.1/db", "percent-encode"),
        ("123?s3cret=x@127.0.0.1/db", "percent-encode"),
        ("s3cret@127.0.0.1:port/db", "not a valid PostgreSQL URL"),
        ("s3cret@127.0.0.1:70000/db", "not a valid PostgreSQL URL"),
        ("s3cret@127.0.0.1/db?shema=a", "Did you mean 'schema'"),
        ('s3cret@127.0.0.1/db?schema=a";DROP', "letters, digits"),
        ("s3cret@127.0.0.1/db?schema=", "letters, digits"),
        ("s3cret@127.0.0.1/db?pool_size=0", "whole number up to 10,000, but got '0'"),
        ("s3cret@127.0.0.1/db?pool_size=9999999999", "up to 10,000"),
        ("s3cret@127.0.0.1/db?lease=1e300", "up to 1,000,000,000"),
        ("s3cret@127.0.0.1/db?port=abc", "port must be a positive whole number"),
        ("s3cret@127.0.0.1/db?application_name=a%00b", "NUL"),
        ("s3cret@127.0.0.1/db?target_session_attrs=main", "one of any, primary"),
        ("s3cret@127.0.0.1/db?timeout=nan", "positive number of seconds"),
        ("s3cret@127.0.0.1/db?sslmode=yes", "verify-full, but got 'yes'"),
        ("s3cret@127.0.0.1/db?pgbouncer=1", "one of true, false"),
    ],
)
def test_a_bad_url_is_explained_and_not_repeated(rest, words):
    with pytest.raises(UsageError, match=words) as raised:
        PostgresStore(f"postgresql://user:{rest}")
    assert "s3cret" not in str(raised.value)


def test_an_option_that_cannot_be_honoured_gives_a_warning(postgres_url):
    with pytest.warns(UserWarning, match="channel_binding is ignored"):
        PostgresStore(f"{postgres_url}&channel_binding=require")


async def test_tls_works_and_can_check_the_certificate(tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [*request.split(), *subject.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with PostgresServer(tls=(certificate, key), log_connections="on") as server:
        url = f"{server.url}?sslmode="
        assert await round_trip(f"{url}require") == "hello"
        assert await round_trip(f"{url}verify-full&sslrootcert={certificate}") == "hello"
        assert "certificate verify failed" in await failure(f"{url}verify-full&sslrootcert=system")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await round_trip(f"{url}verify-full&sslrootcert=system") == "hello"
        logins = [line for line in server.log.splitlines() if "connection authorized" in line]
        assert logins and all("SSL enabled" in line for line in logins)


async def test_a_server_without_tls_is_refused_if_tls_is_required(postgres_url):
    assert "rejected SSL" in await failure(f"{postgres_url}&sslmode=require&timeout=0.3")


async def test_each_failure_to_connect_names_its_cause_and_hides_the_password(
    postgres_url, pgbouncer_url, shared_postgres, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))

        def at(listener):
            address = f":{listener.getsockname()[1]}/"
            return postgres_url.replace(f":{shared_postgres.port}/", address) + "&timeout=0.3"

        for url, words in [
            (postgres_url.replace(PASSWORD, PASSWORD + "!"), "password authentication failed"),
            (pgbouncer_url.replace(PASSWORD, PASSWORD + "!"), "password authentication failed"),
            (postgres_url.replace("/postgres?", "/absent?"), 'database "absent" does not exist'),
            (postgres_url.replace(PASSWORD, "password"), "password authentication failed"),
            (postgres_url.replace(USER, PASSWORD), 'failed for user "***"'),
            (f"{postgres_url}&sslrootcert={tmp_path}/ca.pem", "ca.pem', which sslrootcert names"),
            (f"{postgres_url}&host={tmp_path}&timeout=0.3", "its Unix socket"),
            (at(closed), "Connect call failed"),
            (at(silent), "does not answer"),
        ]:
            text = await failure(url)
            assert words in text and PASSWORD not in text
        async with aclosing(PostgresBus(at(closed))) as bus:
            with pytest.raises(BusError, match="could not be reached"):
                await bus.send("jobs", note(1))
    assert PASSWORD not in caplog.text


async def test_an_administrator_can_create_the_tables_for_a_user_who_may_not(
    shared_postgres, plain_user, cli
):
    user, url = plain_user
    text = await failure(url)
    assert f"agentkit postgres sql --schema {schema_of(url)}" in text and "s3cret" not in text
    shared_postgres.sql(cli("postgres", "sql", "--schema", schema_of(url), "--user", user).out)
    assert await round_trip(url) == "hello"
    async with aclosing(PostgresStore(url)) as store:
        await store.import_entries([], revision=5000)
        assert await store.commit([Put("key", 1)]) > 5000


async def test_a_user_without_the_grants_is_told_so(shared_postgres, plain_user):
    _, url = plain_user
    shared_postgres.sql(schema_sql(schema_of(url)))
    text = await failure(url)
    assert "permission denied" in text and "grants" in text


async def test_a_user_who_owns_an_empty_schema_needs_no_other_right(shared_postgres, plain_user):
    user, url = plain_user
    shared_postgres.sql(f'CREATE SCHEMA {schema_of(url)} AUTHORIZATION "{user}"')
    assert await round_trip(url) == "hello"


async def test_a_newer_format_is_refused(shared_postgres, postgres_url):
    schema = schema_of(postgres_url)
    shared_postgres.sql(f"{schema_sql(schema)} UPDATE {schema}.agentkit_format SET version = 99")
    assert "has format 99" in await failure(postgres_url)


async def test_another_program_s_tables_are_left_alone(shared_postgres, postgres_url):
    schema = schema_of(postgres_url)
    shared_postgres.sql(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.items (name text)")
    assert "another program uses the schema" in await failure(postgres_url)
    assert (
        shared_postgres.sql(f"SELECT count(*) FROM pg_tables WHERE schemaname = '{schema}'") == "1"
    )


@pytest.mark.parametrize("fixture", ["postgres_url", "pgbouncer_url"])
async def test_ten_clients_can_be_the_first_at_once(request, fixture):
    url = request.getfixturevalue(fixture)

    async def start(n):
        async with aclosing(PostgresStore(url)) as store:
            await store.commit([Append("started", [n])])

    async with anyio.create_task_group() as tasks:
        for n in range(10):
            tasks.start_soon(start, n)
    async with aclosing(PostgresStore(url)) as store:
        assert sorted(await store.read("started")) == list(range(10))


def test_trio_is_refused(postgres_url):
    with pytest.raises(UsageError, match="asyncio only"):
        anyio.run(PostgresStore(postgres_url).get, "key", backend="trio")


@pytest.mark.parametrize("user", ["", "two\nlines"])
def test_the_script_is_not_written_for_a_malformed_user(user):
    with pytest.raises(UsageError, match="user must be the name of a database user"):
        schema_sql(user=user)
