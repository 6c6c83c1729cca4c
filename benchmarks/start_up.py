"""Seconds for a short script that smooths an HMM: with an empty kernel cache, then with that cache full."""

import os
import subprocess
import sys
import tempfile
import time

SCRIPT = """
import undertow as ut
ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ut.Gaussian([0, 3], [1, 2])).smooth([0.1, 2.5, 3.1, -0.2])
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for run in ("first ever", "compiled", "compiled", "compiled"):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True)
            print(f"{run}: {time.perf_counter() - start:.2f} s")
