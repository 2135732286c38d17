"""What the outside world saw. It is a SQLite file that agentkit knows nothing about.

It accepts every entry, so an effect that happens twice appears twice.
"""

import sqlite3
from collections import Counter, defaultdict


class Ledger:
    def __init__(self, path):
        self._database = sqlite3.connect(path, isolation_level=None, timeout=60)
        self._database.executescript(
            """
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = OFF;
            PRAGMA cache_size = -100;
            CREATE TABLE IF NOT EXISTS entries (job TEXT, what TEXT);
            CREATE INDEX IF NOT EXISTS by_job ON entries (job, what);
            """
        )

    def add(self, job, what):
        self._database.execute("INSERT INTO entries VALUES (?, ?)", (job, what))

    def has(self, job, what):
        query = "SELECT 1 FROM entries WHERE job = ? AND what = ?"
        return bool(self._database.execute(query, (job, what)).fetchall())

    def by_job(self):
        """Return how often each thing happened, for each job."""
        counts = defaultdict(Counter)
        for job, what in self._database.execute("SELECT job, what FROM entries"):
            counts[job][what] += 1
        return counts
