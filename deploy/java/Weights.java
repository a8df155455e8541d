import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.HashMap;
import java.util.Map;

/** One version of the weights, as docs/formats.md describes it. Never changed once it is made. */
final class Weights {
  final long version;
  final JsonNode spec;
  private final float bias;
  private final Map<Long, float[]> linear, factors;

  /** Reads a weights file. {@code parent} is what a delta changes, and null for a full version. */
  Weights(byte[] file, Weights parent) throws IOException {
    ByteBuffer data = ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN);
    int layoutSize = (int) data.getLong();
    JsonNode layout = Features.JSON.readTree(file, 8, layoutSize);
    JsonNode header = Features.JSON.readTree(layout.at("/__metadata__/stream_ftrl.weights").asText());
    if (header.get("format").asInt() > 2) throw new IOException("the weights have a newer format");
    ByteBuffer body = data.position(8 + layoutSize).slice();
    version = header.get("version").asLong();
    spec = header.get("spec");
    bias = tensor(body, layout.get("bias")).getFloat();
    linear = rows(body, layout.get("linear_keys"), layout.get("linear"), parent == null ? Map.of() : parent.linear);
    factors = rows(body, layout.get("factor_keys"), layout.get("factors"), parent == null ? Map.of() : parent.factors);
  }

  double predict(JsonNode event) {
    double logit = bias, pairs = 0;
    double[] sums = new double[64];
    int interacting = 0;
    for (Features.Entry entry : Features.of(event, spec)) {
      float[] weight = linear.get(entry.key()), vector = factors.get(entry.key());
      if (weight != null) logit += weight[0] * entry.value();
      if (!entry.interacts()) continue;
      interacting++;
      for (int k = 0; vector != null && k < vector.length; k++) {
        pairs += sums[k] * vector[k] * entry.value();
        sums[k] += vector[k] * entry.value();
      }
    }
    logit += pairs / Math.max(interacting, 1);
    return 1 / (1 + Math.exp(-Math.max(-16, Math.min(16, logit))));
  }

  private static Map<Long, float[]> rows(ByteBuffer body, JsonNode keys, JsonNode values, Map<Long, float[]> old) {
    Map<Long, float[]> rows = new HashMap<>(old);
    ByteBuffer keyBytes = tensor(body, keys), valueBytes = tensor(body, values);
    boolean fixedPoint = values.get("dtype").asText().equals("I16");
    while (keyBytes.hasRemaining()) {
      float[] row = new float[values.get("shape").path(1).asInt(1)];
      boolean removed = true;
      for (int k = 0; k < row.length; k++) {
        row[k] = fixedPoint ? valueBytes.getShort() / 8192f : valueBytes.getFloat();
        removed &= row[k] == 0;
      }
      if (removed) rows.remove(keyBytes.getLong());
      else rows.put(keyBytes.getLong(), row);
    }
    return rows;
  }

  private static ByteBuffer tensor(ByteBuffer body, JsonNode tensor) {
    int start = tensor.at("/data_offsets/0").asInt(), end = tensor.at("/data_offsets/1").asInt();
    return body.slice(start, end - start).order(ByteOrder.LITTLE_ENDIAN);
  }
}
