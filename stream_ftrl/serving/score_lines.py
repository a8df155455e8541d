"""JSON Lines in, JSON Lines out: one line of output for each impression."""

from typing import Any, BinaryIO

import msgspec

from stream_ftrl.config.events import KEY, ImpressionSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault
from stream_ftrl.files.source import LineSource
from stream_ftrl.serving.scorer import Scorer


def score_lines(scorer: Scorer, lines: LineSource, out: BinaryIO, explain: bool) -> int:
    """Returns how many lines were malformed."""
    malformed, encoder = 0, msgspec.json.Encoder()
    while not lines.exhausted.all():
        records = lines.read(0)
        model = scorer._model  # one version for the whole batch
        predictions, faults = model.predict(records.values)
        fields = (
            ImpressionSettings() if model.spec.id == KEY else ImpressionSettings(id=model.spec.id)
        )
        ids = Decoder(fields).ids(records.keys, records.values)
        sound, results = iter(predictions.tolist()), []
        for row, fault in enumerate(faults.tolist()):
            result: dict[str, Any] = {"impression_id": ids[row], "prediction": None}
            if fault:
                result["error"] = f"line {records.offsets[row]}: {Fault(fault).cause}"
            else:
                result["prediction"] = next(sound)
                result |= model.explain(records.values.item(row)) if explain else {}
            results.append(result)
        out.write(encoder.encode_lines(results))
        out.flush()
        malformed += len(faults) - len(predictions)
    return malformed
