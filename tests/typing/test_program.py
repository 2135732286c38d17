import os
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("program.py")
ROOT = PROGRAM.parents[2]


def test_a_users_program_passes_strict_type_checks_and_runs(tmp_path):
    env = os.environ | {"MYPYPATH": os.pathsep.join([str(ROOT), str(ROOT / "plugins")])}
    check = ["-m", "mypy", "--strict", "--follow-imports=silent", "--config-file="]
    for command in ([*check, PROGRAM], [PROGRAM]):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
