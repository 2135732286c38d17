"""A reader of the manual, who saves a page's files in a folder and types its commands there."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress

from tests.manual_runner import FILE_COMMENT, ROOT, blocks_of, reader_environment


def replaced(text, old, new):
    """Put the test's own address or path in a block, which must still have the expected one."""
    assert old in text, f"{old!r} is no longer in this block:\n{text}"
    return text.replace(old, str(new))


class Job:
    """A shell script that is running, with its output and errors in a file."""

    def __init__(self, script, log, **options):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                ["bash", "-e", "-c", script],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def expect(self, pattern, times=1):
        """Wait until the output has matched so many times, and return the last match."""
        deadline = time.monotonic() + 90
        while True:
            has_failed = self.process.poll()
            if len(found := re.findall(pattern, self.output)) >= times:
                return found[-1]
            assert not has_failed and time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def finish(self, typed=""):
        """Type the script's input, wait for it to succeed, and return what it printed."""
        self.process.communicate(typed.encode(), timeout=120)
        assert self.process.returncode == 0, self.output
        return self.output

    def kill(self):
        """End the script, and whatever it has left in the background."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.stdin.close()
        self.process.wait()


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self.environment = reader_environment() | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        self._jobs = []

    def save_files_of(self, page):
        """Save the blocks of a page under docs/ that have a file's name."""
        for block in blocks_of(ROOT / "docs" / page):
            comment = FILE_COMMENT.match(block.text)
            if name := block.file or (comment and comment["name"]):
                self.save(name, block.text)

    def save(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def start(self, script, *, cwd=None, **variables):
        log = self.folder / f"job-{len(self._jobs)}.log"
        job = Job(script, log, cwd=cwd or self.folder, env=self.environment | variables)
        self._jobs.append(job)
        return job

    def run(self, script, **options):
        return self.start(script, **options).finish()

    def close(self):
        for job in self._jobs:
            job.kill()
