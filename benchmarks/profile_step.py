"""Where the GPU's time goes in a request, by kernel.

Takes the model flags of `s1 serve`: python benchmarks/profile_step.py --case text-712
"""

import argparse

from torch.profiler import ProfilerActivity, profile

from s1_client import Client
from s1_server import LocalServer, cases
from s1_server.commands import flags
from s1_server.commands.terminal import print_table

CALLS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", required=True, choices=cases.load())
    flags.add_model_flags(parser)
    parsed = parser.parse_args()
    with LocalServer(flags.settings_from(parsed)) as server, Client(server.address) as client:
        for name in parsed.case:
            case = cases.load()[name]
            client.predict(case.questions, image=case.image, text=case.text)
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                for _ in range(CALLS):
                    client.predict(
                        case.questions, image=case.image, text=case.text, skip_cache=True
                    )
            kernels = sorted(
                (event.self_device_time_total / CALLS / 1000, event.count // CALLS, event.key[:60])
                for event in profiler.key_averages()
                if event.self_device_time_total
            )
            print(f"{name}: {sum(ms for ms, _, _ in kernels):.2f} ms in kernels")
            print_table(
                ("kernel", "launches", "ms"),
                ((key, str(count), f"{ms:.3f}") for ms, count, key in reversed(kernels[-20:])),
            )


if __name__ == "__main__":
    main()
