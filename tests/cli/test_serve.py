import signal

from tests.redis_server import redis_url, shared_redis

__all__ = ["redis_url", "shared_redis"]


def test_an_agent_on_the_bus_answers_another_process_until_it_is_stopped(cli, redis_url):
    cli.env |= {"AGENTKIT_STORE": redis_url, "AGENTKIT_BUS": redis_url}
    server = cli.start("serve", "app.py:echo")
    server.expect("Serving echo on the bus.")
    ran = cli("run", "app.py:forward", "hello")
    assert (ran.code, ran.out) == (0, "hello\n")
    assert server.signal(signal.SIGTERM).wait().code == 0
    assert "a stray print" in server.out
    assert "No mailbox 'echo'" in cli("run", "app.py:forward", "hello").err


def test_it_goes_on_with_a_run_once_that_is_approved(stored):
    [paused] = stored("run", "app.py:refunds", "500", "--run-id", "r1", "--json").records
    server = stored.start("serve", "app.py")
    stored("runs", "approve", paused["pending"][0]["id"])
    server.expect("Recovered run r1: completed.")
    assert stored.lines("paid") == ["500"]


def test_misuse_is_refused(cli):
    for arguments, words in [
        ("--address :1", "--address is for"),
        ("--protocol mpc", "'mcp'"),
        ("--http :1 --mcp", "--http cannot be combined"),
    ]:
        ran = cli("serve", "app.py", *arguments.split())
        assert ran.code == 2 and words in ran.err
