"""What `allow_flush_step()` costs the producer, beside a bare event record plus a queue put.

Both have a thread that waits on their events, and the GPU is behind both, as it is when serving.
"""

import queue
import statistics
import threading
import time

import torch

from s1_telemetry import Recorder

ROUNDS, STEPS_PER_ROUND = 40, 50
BUSY_CYCLES = 50_000_000  # Outlasts a round's launches.


def main() -> None:
    x = torch.ones(2560, device="cuda")
    bare: queue.SimpleQueue = queue.SimpleQueue()

    def consume() -> None:
        while grant := bare.get():
            grant[1].synchronize()

    def bare_grant() -> None:
        event = torch.cuda.Event()
        event.record()
        bare.put((1, event))

    consumer = threading.Thread(target=consume)
    consumer.start()
    with Recorder(lambda record: None, drain_policy="step_gated") as recorder:
        grants = {"event and put": bare_grant, "allow_flush_step": recorder.allow_flush_step}
        samples: dict[str, list[int]] = {name: [] for name in grants}
        for _ in range(1 + ROUNDS):
            for name, grant in grants.items():
                torch.cuda._sleep(BUSY_CYCLES)
                for _ in range(STEPS_PER_ROUND):
                    recorder.emit(x)
                    started = time.perf_counter_ns()
                    grant()
                    samples[name].append(time.perf_counter_ns() - started)
                recorder.allow_flush_step()
                recorder.flush_and_wait()
    bare.put(None)
    consumer.join()

    print(torch.cuda.get_device_name())
    medians = {name: statistics.median(ns[STEPS_PER_ROUND:]) / 1000 for name, ns in samples.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.1f} microseconds")
    print(f"ratio: {medians['allow_flush_step'] / medians['event and put']:.2f}")


if __name__ == "__main__":
    main()
