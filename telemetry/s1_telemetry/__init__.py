"""Gets tensors out of a running PyTorch program without making it wait, CUDA graphs included."""

from s1_telemetry.recorder import Recorder
from s1_telemetry.records import DrainError, Record, Sink
from s1_telemetry.reservations import Reservation, Tap
from s1_telemetry.sinks import SafetensorsSink

__all__ = ["DrainError", "Record", "Recorder", "Reservation", "SafetensorsSink", "Sink", "Tap"]
