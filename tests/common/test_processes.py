import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


def test_two_threads_lower_and_keep_stdout(xnnpack):
    stdout_inode, x = os.fstat(1).st_ino, torch.randn(1, 8)
    models = [nn.Linear(8, 8).eval() for _ in range(4)]
    with ThreadPoolExecutor(2) as executor:
        outputs = list(executor.map(lambda model: xnnpack.lower(model, (x,)).run(x), models))
    torch.testing.assert_close(outputs, [model(x) for model in models])
    assert os.fstat(1).st_ino == stdout_inode


def test_child_ends_with_its_killed_parent(tmp_path):
    script = """
import os, time
from lowerkit.common.lowering.isolation import isolated
pipe = os.dup(1)
isolated("Sleeping", lambda: (os.write(pipe, b"started\\n"), time.sleep(120)))
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.send_signal(signal.SIGKILL)
        parent.communicate(timeout=60)  # The pipe stays open as long as the child lives.
