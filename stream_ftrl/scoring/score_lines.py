"""JSON Lines in, JSON Lines out: one line of output for each impression."""

from typing import Any, BinaryIO

import msgspec

from stream_ftrl.files.source import LineSource
from stream_ftrl.scoring.source import ModelSource


def score_lines(source: ModelSource, lines: LineSource, out: BinaryIO, explain: bool) -> int:
    """Returns how many lines were malformed."""
    malformed, encoder = 0, msgspec.json.Encoder()
    while not lines.exhausted.all():
        model = source.model  # one version for the whole batch
        records, faults = model.items(lines.read())
        predictions, unhashed = model.predict(records.values.take(faults == 0))
        faults[faults == 0] = unhashed
        sound, results, ids = iter(predictions.tolist()), [], model.ids(records)
        for row, fault in enumerate(faults.tolist()):
            result: dict[str, Any] = {"impression_id": ids[row], "prediction": None}
            if fault:
                cause = model.cause(fault, records.values.item(row))
                result["error"] = f"line {records.offsets[row]}: {cause}"
            else:
                result["prediction"] = next(sound)
                result |= model.explain(records.values.item(row)) if explain else {}
            results.append(result)
        out.write(encoder.encode_lines(results))
        out.flush()
        malformed += len(faults) - len(predictions)
    return malformed
