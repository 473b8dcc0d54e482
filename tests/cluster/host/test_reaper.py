import subprocess
import sys
import time

import psutil

from support.cluster import alive, eventually

LAUNCHER = """
import subprocess, sys
from lorafleet.cluster.host.reaper import reaped

with reaped():
    parent = subprocess.Popen(["sh", "-c", "sleep 60 & echo $!; wait"], start_new_session=True)
    sys.stdin.read()
"""


def test_an_orphan_of_a_killed_launcher_is_ended_and_a_stranger_is_not():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", LAUNCHER], **pipes) as launcher,
        subprocess.Popen(["cat"], **pipes) as stranger,
    ):
        orphan = psutil.Process(int(launcher.stdout.readline()))
        (reaper,) = set(psutil.Process(launcher.pid).children()) - {orphan.parent()}
        eventually(lambda: "_psutil" in str(reaper.memory_maps()))
        time.sleep(2)  # for it to look around
        orphan.parent().kill()
        launcher.kill()
        eventually(lambda: not alive([orphan, reaper]))
        assert stranger.poll() is None
