"""What a contender costs before its first round, in CPU time. Prints one line of JSON."""

import importlib
import json
import sys
import time
from dataclasses import replace

from .contenders import CONTENDERS


def cost(action, times=1):
    start = time.process_time()
    for _ in range(times):
        value = action()
    return 1e3 * (time.process_time() - start) / times, value


def main(name):
    contender, figures = CONTENDERS[name], {}
    figures["import_ms"], _ = cost(
        lambda: [importlib.import_module(each) for each in contender.imports.split(", ")]
    )

    import anyio

    from . import trial
    from .workloads import WORKLOADS

    module, setup = (
        importlib.import_module(f"{__package__}.contenders.{contender.module}"),
        contender.setup,
    )

    async def measure():
        functions = trial.functions(replace(setup, tools=200), iter(range(sys.maxsize)))
        async with module.connect(setup) as client:
            tools = [module.define(functions[0], setup)]
            await trial.laps(module.build(client, tools, setup), WORKLOADS["small"])
            figures["answer_ms"] = 1e3 * time.process_time()
            figures["build_ms"], _ = cost(lambda: module.build(client, tools, setup), times=20)
            figures["define_ms"], _ = cost(
                lambda: module.build(
                    client, [module.define(function, setup) for function in functions], setup
                )
            )

    anyio.run(measure)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
