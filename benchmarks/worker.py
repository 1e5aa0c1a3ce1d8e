"""A contender's process. It reads a job from each line of its input, and writes each result as a line.

Every job runs in a fork, which starts with clean memory and a clean peak, without paying for the imports again.
"""

import importlib
import json
import os
import signal
import sys
import traceback

from . import breakdown, trial
from .contenders import CONTENDERS
from .workloads import Setup, Shape


def perform(module, job):
    signal.alarm(job["limit"])
    arguments = module, Setup(**job["setup"]), Shape(**job["shape"]), job["seconds"], job["delay"]
    if not job["profile"]:
        return trial.run(*arguments)
    sampler = breakdown.Sampler()
    return trial.run(*arguments, around=sampler.running) | sampler.shares()


def main(name):
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not pass for a result.
    module = importlib.import_module(f"{__package__}.contenders.{CONTENDERS[name].module}")
    trial.run(module, CONTENDERS[name].setup, trial.WARM_UP)  # Lazy imports, once for all forks.
    print("{}", file=results)
    for line in sys.stdin:
        job = json.loads(line)
        if (child := os.fork()) == 0:
            try:
                print(json.dumps(perform(module, job)), file=results)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            print(
                json.dumps({"over": job["limit"]} if code == -signal.SIGALRM else {"failed": code}),
                file=results,
            )


if __name__ == "__main__":
    main(sys.argv[1])
