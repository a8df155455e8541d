"""Simulated worlds with known true rates, run through the live trainer to judge its guards.

    catalogue.py   the worlds, each a few lines of data: add yours there
    world.py       what a world is, and its impressions with their true rates
    behaviour.py   what people do: cycles, bursts, launches
    streams.py     the records that a world writes, and when each arrives
    faults.py      what a pipeline does to those records
    running.py     the trainer and an ad server, in memory
    results.py     the figures and the verdict

Times are milliseconds since the world began, at a midnight.
"""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does: idle ones spin
