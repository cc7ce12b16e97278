"""Answers the harness, one JSON object a line each way, so that a peer starts only once."""

import json
import sys
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


def answer_each(answer: Callable[[Json], Json]) -> None:
    """An empty question gets an empty answer, which shows that the peer has started."""
    for question in map(json.loads, sys.stdin):
        print(json.dumps(question and answer(question)), flush=True)
