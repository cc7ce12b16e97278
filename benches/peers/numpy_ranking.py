"""Times the ranking job in process: `numpy_ranking.py TABLES`."""

import sys
from functools import partial
from pathlib import Path

from ranking import Ranking
from round_trips import time_calls
from worker import answer_each

if __name__ == "__main__":
    job = Ranking(Path(sys.argv[1]))
    answer_each(partial(time_calls, job, job.assemble))
