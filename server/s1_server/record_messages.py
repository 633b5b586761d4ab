"""Encodes the engine's records as protobuf, in stream messages small enough for any client."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from s1.v1 import decision_pb2 as pb
from s1_engine.core.messages import Prediction
from s1_engine.observing.records import (
    Gap,
    LayerRecords,
    LayerStats,
    LogitLenses,
    Records,
    StepReport,
    Tensors,
)
from s1_server import translation

# A message is closed once it reaches either bound. Encoding it then holds the GIL, and so delays
# any request that arrives meanwhile, for about a millisecond at most.
_MESSAGE_RECORDS = 192
_MESSAGE_BYTES = 512 << 10


def add_to_response(response: pb.PredictResponse, all_records: Iterable[Records]) -> None:
    for records in all_records:
        for _ in _add(records, response.records.add, None):
            pass


def to_stream(all_records: Iterable[Records]) -> Iterator[pb.StreamRecordsResponse]:
    """Encodes lazily, so that the caller can wait for an idle moment between messages."""
    message, size, count = pb.StreamRecordsResponse(), 0, 0

    def add() -> pb.Record:
        return message.records.add()

    for records in all_records:
        for added in _add(records, add, _MESSAGE_BYTES):
            size, count = size + added.ByteSize(), count + 1
            # A tensor's later part ends its message, so streams can be merged between messages.
            if size >= _MESSAGE_BYTES or count == _MESSAGE_RECORDS or added.tensor.offset:
                yield message
                message, size, count = pb.StreamRecordsResponse(), 0, 0
    if count:
        yield message


def _add(
    records: Records, add: Callable[[], pb.Record], max_data_bytes: int | None
) -> Iterator[pb.Record]:
    """Fills each record that `add` appends, in place, and yields it once it is complete."""
    common = pb.Record(kind=translation.WIRE_KINDS[records.kind], **records.origin._asdict())
    if not isinstance(records, LayerRecords):
        (record := add()).CopyFrom(pb.Record(sequence=records.sequence, **_body(records.body)))
        record.MergeFrom(common)
        yield record
        return
    common.question_id = records.question_id
    common.token_start, common.token_end = records.tokens.start, records.tokens.stop

    def begin(index: int) -> pb.Record:
        record = add()
        record.CopyFrom(common)
        record.sequence, record.layer = records.sequence + index, records.layers[index]
        return record

    match records.body:
        case Tensors(dtype, shape, data, characters):
            total, length = data.shape[1], max_data_bytes or data.shape[1]
            common.tensor.CopyFrom(pb.Tensor(dtype=dtype, shape=shape, total_bytes=total))
            if characters is not None:
                common.char_starts[:], common.char_ends[:] = characters.T.tolist()
            for index, offset in itertools.product(range(len(data)), range(0, total, length)):
                tensor = (record := begin(index)).tensor
                tensor.data, tensor.offset = data[index, offset : offset + length].tobytes(), offset
                yield record
        case LayerStats(layer_types, norms, max_abs, non_finite):
            for index, values in enumerate(zip(norms, max_abs, non_finite, strict=True)):
                stats = (record := begin(index)).layer_stats
                stats.layer_type = translation.WIRE_LAYER_TYPES[layer_types[index]]
                stats.norm, stats.max_abs, stats.non_finite = values
                yield record
        case LogitLenses(option_ids, by_layer):
            for index, row in enumerate(by_layer):
                probabilities = (record := begin(index)).logit_lens.probabilities
                for option_id, probability in zip(option_ids, row, strict=True):
                    probabilities[option_id] = probability
                yield record


def _body(body: StepReport | Prediction | Gap) -> dict[str, Any]:
    if isinstance(body, Prediction):
        return {"decision": translation.decision_fields(body)}
    if isinstance(body, Gap):
        reasons = [f"GAP_REASON_{reason.name}" for reason in sorted(body.reasons)]
        missed = sum(body.missed_by_kind.values())
        return {"gap": body._asdict() | {"missed": missed, "reasons": reasons}}
    execution, *vision = map(translation.to_execution, (body.execution, *body.vision))
    return {"step_report": body._asdict() | {"execution": execution, "vision": vision}}
