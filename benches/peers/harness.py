"""What the two Python drivers share. benches/speed/peers.rs runs them."""

import datetime
import itertools
import statistics
import sys
import time

CALL = sys.argv[1]
CALLERS, ENTITIES_PER_CALL = int(sys.argv[2]), int(sys.argv[3])
SECONDS = float(sys.argv[4])

# The same as `Task` in benches/speed/models.rs.
SAMPLE = {
    "points": 1_234_567,
    "priority": 4,
    "title": "Write the quarterly report",
    "owner": "user-12345",
    "status": "in-progress",
    "notes": "n" * 200,
    "progress": 0.625,
    "done": False,
    "created": datetime.datetime.fromtimestamp(1_700_000_000.123, datetime.timezone.utc),
    "tags": ["work", "finance", "urgent"],
}

_ids = itertools.count(5_000_000_000_000_000, ENTITIES_PER_CALL)


def turns(end, latencies):
    """Yields the IDs for one call after another until `end`, and times each."""
    while True:
        started, first = time.perf_counter(), next(_ids)
        yield range(first, first + ENTITIES_PER_CALL)
        ended = time.perf_counter()
        latencies.append(ended - started)
        if ended >= end:
            return


def measure(run_callers):
    """`run_callers` takes one `turns` for each caller, and runs them all at once."""
    for seconds in (SECONDS / 4, SECONDS):  # the first warms up
        end, latencies, cpu = time.perf_counter() + seconds, [], time.process_time()
        run_callers([turns(end, latencies) for _ in range(CALLERS)])
        cpu = time.process_time() - cpu
    print(cpu * 1e6 / len(latencies) / ENTITIES_PER_CALL, statistics.median(latencies) * 1e6)
