import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PROGRAMS = [HERE / "program.py", HERE / "tool_calls.py", HERE / "blocking.py"]
ROOT = HERE.parents[1]


def test_users_programs_pass_strict_type_checks_and_run(tmp_path):
    env = os.environ | {"MYPYPATH": os.pathsep.join([str(ROOT), str(ROOT / "plugins")])}
    check = ["-m", "mypy", "--strict", "--follow-imports=silent", "--config-file="]
    for command in ([*check, *PROGRAMS], *([program] for program in PROGRAMS)):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
