package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.zip.CRC32;

/** A full version or a delta, read from its safetensors file as docs/formats.md describes. */
record WeightsFile(JsonNode header, float bias, Rows linear, Rows factors) {
  private static final int FORMAT = 2;

  static WeightsFile read(byte[] file) throws IOException {
    try {
      ByteBuffer data = ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN);
      int layoutSize = Math.toIntExact(data.getLong());
      ByteBuffer body = data.position(8 + layoutSize).slice();
      JsonNode layout = Json.TEXT.readTree(file, 8, layoutSize);
      String text = layout.at("/__metadata__/stream_ftrl.weights").textValue();
      JsonNode header = Json.TEXT.readTree(text);
      refuseNewer(header);
      verify(text, body, layout);
      return new WeightsFile(
          header,
          tensor(body, layout.get("bias")).getFloat(),
          rows(body, layout.get("linear_keys"), layout.get("linear")),
          rows(body, layout.get("factor_keys"), layout.get("factors")));
    } catch (RuntimeException error) {
      throw new IOException("the layout is not that of stream-ftrl's weights", error);
    }
  }

  /** Nothing else in a header or a manifest means anything until its format is known. */
  static void refuseNewer(JsonNode document) throws IOException {
    if (isNewer(document)) {
      throw new IOException("the weights have format " + document.get("format") + ", and this scorer reads up to " + FORMAT + ": upgrade it");
    }
  }

  static boolean isNewer(JsonNode document) {
    return document.path("format").asInt() > FORMAT;
  }

  boolean isDelta() {
    return header.hasNonNull("parent");
  }

  private static void verify(String header, ByteBuffer body, JsonNode layout) throws IOException {
    CRC32 checksum = new CRC32();
    checksum.update(header.getBytes(StandardCharsets.UTF_8));
    for (String name : List.of("bias", "linear_keys", "linear", "factor_keys", "factors")) {
      checksum.update(tensor(body, layout.get(name)));
    }
    if ((int) checksum.getValue() != tensor(body, layout.get("crc32")).getInt()) {
      throw new IOException("the weights' checksum does not match");
    }
  }

  private static Rows rows(ByteBuffer body, JsonNode keysTensor, JsonNode valuesTensor) throws IOException {
    ByteBuffer keyBytes = tensor(body, keysTensor), valueBytes = tensor(body, valuesTensor);
    boolean fixedPoint = valuesTensor.get("dtype").asText().equals("I16");
    int width = valuesTensor.get("shape").path(1).asInt(1);
    long[] keys = new long[keyBytes.remaining() / 8];
    float[] values = new float[valueBytes.remaining() / (fixedPoint ? 2 : 4)];
    if (values.length != (long) keys.length * width) throw new IOException("the weights' shape does not match their keys");
    keyBytes.asLongBuffer().get(keys);
    for (int at = 0; at < values.length; at++) values[at] = fixedPoint ? valueBytes.getShort() / 8192f : valueBytes.getFloat();
    return new Rows(keys, values, width);
  }

  private static ByteBuffer tensor(ByteBuffer body, JsonNode tensor) {
    int start = tensor.at("/data_offsets/0").asInt(), end = tensor.at("/data_offsets/1").asInt();
    return body.slice(start, end - start).order(ByteOrder.LITTLE_ENDIAN);
  }
}
