"""Runs the manual's examples, in order, as one script."""

import re
import subprocess
import sys

from harness import PATIENCE, ROOT


def test_the_manuals_examples_run(server):
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    assert blocks
    script = "\n".join(blocks).replace("127.0.0.1:50051", server.address)
    assert subprocess.run([sys.executable, "-c", script], timeout=PATIENCE).returncode == 0
