"""`python -m tests.upgrade.write NAME URL` fills a store, and prints what it has to tell."""

import json
import sys

import anyio

from tests.crash import shop1, test_paused1
from tests.upgrade import business

WRITERS = {"paused": test_paused1.fill, "shop": shop1.fill, "business": business.fill}

if __name__ == "__main__":
    print(json.dumps(anyio.run(WRITERS[sys.argv[1]], sys.argv[2])))
