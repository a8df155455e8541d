"""Checks a kernel against its oracle.

    NUMBA_BOUNDSCHECK=1 python -m tests.sources.schemas.fuzz avro N

For each of N generated schemas, records are read whole, cut and mutated. A broken record has a
buffer to itself, so a read past its end is out of bounds.
"""

import random
import sys

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.sources.schemas.oracles import Avro, Protobuf, parsed
from tests.sources.schemas.registry import running_registry

PIECES = [bytes([symbol]) for symbol in b"\0\1\2\n\x0b\x0c\x7f\x80\xed\xff"]
PIECES += [b"", b"\xff" * 9 + b"\1", b"\xfe" * 9 + b"\1", b"\xfe\xff\xff\xff\x0f", b"\x80" * 11]


def read(transcoder, *values):
    records, parse_errors = transcoder.to_json(Records.of(Blobs.of(values)))
    texts = map(records.values.item, range(len(values)))
    return [
        text if parse_error else parsed(text.decode())
        for text, parse_error in zip(texts, parse_errors, strict=True)
    ]


def main(format, count):
    rng, outcomes = random.Random(0), [0, 0]
    with running_registry() as registry:
        transcoder = Transcoder(format, registry.properties)
        for number in range(1, count + 1):
            oracle = {"avro": Avro, "protobuf": Protobuf}[format](rng)
            registry.schemas.append(oracle.answer)
            frame, made = (
                number.to_bytes(5) + oracle.message_indexes,
                [oracle.record() for _ in range(8)],
            )
            found = read(transcoder, *(frame + body for body, _ in made))
            for (body, expected), value in zip(made, found, strict=True):
                assert value == expected, (number, value, expected)
                for _ in range(10):
                    at = rng.randrange(len(body) + 1)
                    refused = read(transcoder, frame + body[:at]) == [frame + body[:at]]
                    assert refused != oracle.accepts(body[:at]), (number, body[:at])
                    # What is not refused must be JSON, which `read` sees to.
                    mutated = frame + body[:at] + rng.choice(PIECES) + body[at + rng.randrange(3) :]
                    outcomes[read(transcoder, mutated) == [mutated]] += 1
    print(*outcomes)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
