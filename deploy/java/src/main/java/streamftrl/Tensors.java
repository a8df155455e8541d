package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** A safetensors file, viewed in place. A faulty layout throws some {@code RuntimeException}. */
record Tensors(JsonNode metadata, JsonNode layout, ByteBuffer body) {
  static Tensors of(byte[] file) throws IOException {
    ByteBuffer data = ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN);
    int layoutSize = Math.toIntExact(data.getLong());
    ByteBuffer body = data.position(8 + layoutSize).slice();
    ObjectNode layout = (ObjectNode) Json.TEXT.readTree(file, 8, layoutSize);
    return new Tensors(layout.remove("__metadata__"), layout, body);
  }

  ByteBuffer bytes(String name) {
    JsonNode offsets = layout.required(name).required("data_offsets");
    int start = offsets.required(0).asInt(), end = offsets.required(1).asInt();
    return body.slice(start, end - start).order(ByteOrder.LITTLE_ENDIAN);
  }

  Rows rows(String keysName, String valuesName) throws IOException {
    ByteBuffer keyBytes = bytes(keysName), valueBytes = bytes(valuesName);
    boolean fixedPoint = layout.get(valuesName).get("dtype").asText().equals("I16");
    int width = layout.get(valuesName).get("shape").path(1).asInt(1);
    long[] keys = new long[keyBytes.remaining() / 8];
    int[] values = new int[valueBytes.remaining() / (fixedPoint ? 2 : 4)];
    if (values.length != (long) keys.length * width) throw new IOException("the weights' shape does not match their keys");
    keyBytes.asLongBuffer().get(keys);
    for (int at = 0; at < values.length; at++) {
      values[at] = fixedPoint ? Float.floatToRawIntBits(valueBytes.getShort() / 8192f) : valueBytes.getInt();
    }
    return new Rows(keys, values, width);
  }
}
