"""Build two commits and fail if the second is slower: python -m benches.compare BASE HEAD

The builds take turns on each workload, in several fresh processes so that no lucky memory layout decides.
A slowdown is real when the median ratio is above the tolerance and nine in ten of the turns agree.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

TOLERANCE = 1.10
PROCESSES, TURNS = 6, 5
GUARDED = [
    "run, fixed, 7 x 24",
    "run, fixed, 36 x 24",
    "run, fixed, 221 x 304",
    "run, default, 7 x 24",
    "run, default, 36 x 24",
    "run, default, 221 x 304",
    "step from Python, fixed, 7 x 24",
    "fleet of 1,024, run, fixed, 7 x 24",
    "score, N = 96, float64",
    "score, N = 720, float32, forecast",
    "scan, horizon 96, 7 channels",
    "welch, N = 96, 1 instances",
    "Summary.update, N = 96, 7 channels",
    "mint_shrink, 555 nodes",
    "frames, mint_shrink, 555 nodes",
]


def build(revision):
    commit = subprocess.check_output(["git", "rev-parse", "--verify", f"{revision}^{{commit}}"], text=True).strip()
    target = Path("build/compare", commit).resolve()
    if not (target / "cohercast").exists():
        print(f"Building {revision}", flush=True)
        options = ["--quiet", "--no-build-isolation", "--no-deps", "--target", target]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, f"git+file://{Path.cwd()}@{commit}"], check=True
        )
    return target


def serve():
    """Time each workload whose name comes on standard input."""
    from benches.timing import fastest
    from benches.workloads import ALL_CORES, ROWS

    if ALL_CORES:
        os.sched_setaffinity(0, {min(ALL_CORES)})
    calls = {name: next(ROWS[name][1]()).call for name in GUARDED}
    print("ready", flush=True)
    for line in sys.stdin:
        print(fastest(calls[line.strip()], 2), flush=True)


def ratios(base, head):
    found = {name: [] for name in GUARDED}
    for _ in range(PROCESSES):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", "from benches.compare import serve; serve()"]
        servers = [
            subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(path)}, **pipes) for path in (base, head)
        ]
        if not all(server.stdout.readline() for server in servers):
            sys.exit("a build could not run the workloads")
        for name in GUARDED:
            for turn in range(TURNS):
                times = {}
                for server in servers[:: 1 if turn % 2 else -1]:
                    print(name, file=server.stdin, flush=True)
                    times[server] = float(server.stdout.readline())
                found[name].append(times[servers[1]] / times[servers[0]])
        for server in servers:
            server.communicate()
    return found


if __name__ == "__main__":
    failed = False
    for name, values in ratios(*map(build, sys.argv[1:3])).items():
        median = statistics.median(values)
        slower = median > TOLERANCE and statistics.quantiles(values, n=10)[0] > 1
        failed |= slower
        print(f"{name:40} {median - 1:+6.1%} {'SLOWER' * slower}")
    sys.exit(failed)
