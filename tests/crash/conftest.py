import shutil
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest

from tests.crash.story import url_of
from tests.redis_server import RedisServer

HERE = Path(__file__).parent


@pytest.fixture
def copy_of_release1(tmp_path):
    """Return the URL of a new copy of what release 0.1 stored: `copy("redis", "shop")`."""
    numbers = count()

    def copy(kind, name):
        (folder := tmp_path / f"copy-{next(numbers)}").mkdir()
        if kind == "sqlite":
            shutil.copy(HERE / f"{name}1.db", folder / "agents.db")
            return url_of(folder)
        shutil.copy(HERE / "release1.rdb", folder / "dump.rdb")
        return f"{servers.enter_context(RedisServer(folder)).url}?prefix={name}"

    with ExitStack() as servers:
        yield copy
