"""The servers, and the things that happen to them."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import anyio

ROOT = Path(__file__).parents[2]
TOKEN = "soak"


class Server:
    """One `agentkit serve` process. `url` is None while it is not listening."""

    def __init__(self, number, folder, store_url):
        self.number, self.url, self.release, self.process = number, None, "1", None
        self.log = folder / f"server-{number}.log"
        self._store_url = store_url

    async def start(self):
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        variables = {
            "SOAK_RELEASE": self.release,
            "SOAK_SERVER": str(self.number),
            "SOAK_URL": self._store_url,
            "AGENTKIT_TOKEN": TOKEN,
            "PYTHONPATH": os.pathsep.join(paths),
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "agentkit", "serve", "tests.soak.app"]
        with self.log.open("a") as output:
            start = output.tell()
            self.process = subprocess.Popen(
                [*command, "--http", "127.0.0.1:0"],
                cwd=self.log.parent,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        with anyio.fail_after(120):
            while b"/console" not in (text := self.log.read_bytes()[start:]):
                self.check_alive()
                await anyio.sleep(0.1)
        self.url = text.partition(b"/console")[0].split()[-1].decode()

    def check_alive(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"Server {self.number} ended by itself. See {self.log}.")

    def kill(self):
        self.url = None
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    async def stop(self):
        self.url = None
        self.process.terminate()
        with anyio.fail_after(90):
            while self.process.poll() is None:
                await anyio.sleep(0.1)


class Cluster:
    """Three servers and their database. Server 0 is never killed, so that a leak can show."""

    def __init__(self, folder, database, random):
        self.servers = [Server(number, folder, database.url) for number in range(3)]
        self.counts = Counter()
        self._database, self._random = database, random

    async def start(self):
        for server in self.servers:
            await server.start()

    def kill(self):
        for server in self.servers:
            server.kill()

    async def disturb(self, seconds):
        """Cause one fault after another for that long, with deploys at fixed points."""
        began, everyone, others = anyio.current_time(), self.servers, self.servers[1:]
        deploys = [(0.05, "2", everyone), (0.45, "faulty", others), (0.45, "2", others)]
        deploys.append((0.9, "3", everyone))
        turn = 0
        while (progress := (anyio.current_time() - began) / seconds) < 1 or deploys:
            await anyio.sleep(self._random.uniform(0.5, 1.5) * min(20, seconds / 15))
            for server in self.servers:
                server.check_alive()
            if deploys and deploys[0][0] <= progress:
                what = await self._deploy(*deploys.pop(0)[1:])
            elif (turn := turn + 1) % 4 == 2:
                # Calls wait 15 seconds for the database, so a long outage makes them fail.
                what = await self._restart_database(20 if turn % 8 == 6 else 1)
            else:
                what = await self._kill_server(self._random.choice(others))
            print(f"{anyio.current_time() - began:5.0f} s: {what}", flush=True)

    async def _deploy(self, release, servers):
        for server in servers:
            await server.stop()
            server.release = release
            await server.start()
        self.counts["deploys"] += 1
        return f"deployed release {release} to {len(servers)} servers"

    async def _restart_database(self, outage):
        self._database.kill()
        await anyio.sleep(outage)
        await anyio.to_thread.run_sync(self._database.start)
        self.counts[f"database outages of {outage} s"] += 1
        return f"killed the database, and started it after {outage} s"

    async def _kill_server(self, server):
        server.kill()
        await anyio.sleep(self._random.choice([0, 8]))  # The second is longer than a lease.
        await server.start()
        self.counts["server kills"] += 1
        return f"killed server {server.number}, and started it again"
