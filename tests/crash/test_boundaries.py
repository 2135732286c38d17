import itertools
import signal

import anyio
import pytest

from tests.crash.story import PROCESSES, audit, victim

PARTS = 4


@pytest.mark.parametrize("part", range(1, PARTS + 1))
def test_a_kill_before_or_after_any_commit_repeats_and_loses_nothing(tmp_path, part):
    doubts = []
    for boundary in itertools.count(part, PARTS):
        (folder := tmp_path / str(boundary)).mkdir()
        (process := PROCESSES.Process(target=victim, args=(folder, boundary))).start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        try:
            doubts += anyio.run(audit, folder)
        except BaseException as error:
            error.add_note(f"The process was killed at boundary {boundary}.")
            raise
        if process.exitcode == 0:
            break
    assert boundary > 60 and doubts
