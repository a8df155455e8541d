package streamftrl;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Map;
import java.util.Set;
import java.util.zip.CRC32;

/** A full version or a delta, read from its safetensors file as docs/formats.md describes. */
record WeightsFile(JsonNode header, float bias, Rows linear, Rows factors, Rows corrections, Rows pasts) {
  private static final int FORMAT = 3;
  /** The names in a header's {@code requires} that this release implements. */
  private static final Set<String> COMPUTED = Set.of(
      "category", "number", "dot", "list", "cross",
      "resolutions", "log", "buckets", "separator", "array_paths", "slates", "first_places", "schema", "linear_only",
      "history", "q2.13", "overflow", "corrections");

  static WeightsFile read(byte[] file) throws IOException {
    try {
      Tensors tensors = Tensors.of(file);
      JsonNode header = verifiedHeader(tensors);
      refuseUnknownRequirements(header);
      return new WeightsFile(
          header,
          tensors.bytes("bias").getFloat(),
          withOverflow(tensors, "linear_keys", "linear"),
          withOverflow(tensors, "factor_keys", "factors"),
          optional(tensors, "correction_keys", "corrections", 1),
          optional(tensors, "history_keys", "history", History.WIDTH));
    } catch (JsonProcessingException | RuntimeException error) {
      throw new IOException("the layout is not that of stream-ftrl's weights", error);
    }
  }

  /** Nothing else in a header or a manifest means anything until its format is known. */
  static void refuseNewer(JsonNode document) throws NewerWeightsException {
    if (document.path("format").asInt() > FORMAT) {
      throw new NewerWeightsException(
          "the weights have format " + document.get("format") + ", and this scorer reads up to " + FORMAT + ": upgrade it");
    }
  }

  boolean isDelta() {
    return header.hasNonNull("parent");
  }

  private static Rows optional(Tensors tensors, String keys, String values, int width) throws IOException {
    Rows rows = tensors.layout().has(values) ? tensors.rows(keys, values) : Rows.empty(width);
    if (rows.width != width) throw new IOException("the weights' shape does not match their keys");
    return rows;
  }

  /** Rows that do not fit in q2.13 are stored again as floats. Zeros stay, since a delta removes with them. */
  private static Rows withOverflow(Tensors tensors, String keys, String values) throws IOException {
    Rows rows = tensors.rows(keys, values);
    return tensors.layout().has("overflow_" + values) ? rows.with(tensors.rows("overflow_" + keys, "overflow_" + values), true) : rows;
  }

  private static JsonNode verifiedHeader(Tensors tensors) throws IOException {
    String text = tensors.metadata().required("stream_ftrl.weights").textValue();
    JsonNode header = Json.TEXT.readTree(text);
    refuseNewer(header);
    boolean old = OldFormats.covers(header);
    CRC32 checksum = new CRC32();
    checksum.update(text.getBytes(UTF_8));
    if (old) OldFormats.addTensors(checksum, tensors);
    else addTensors(checksum, tensors);
    if ((int) checksum.getValue() != tensors.bytes("crc32").getInt()) throw new IOException("the weights' checksum does not match");
    return old ? OldFormats.converted(header) : header;
  }

  private static void addTensors(CRC32 checksum, Tensors tensors) {
    tensors.layout().properties().stream()
        .map(Map.Entry::getKey)
        .filter(name -> !name.equals("crc32"))
        .sorted(Comparator.comparing(name -> name.getBytes(UTF_8), Arrays::compareUnsigned))
        .forEachOrdered(name -> {
          checksum.update(name.getBytes(UTF_8));
          checksum.update(tensors.bytes(name));
        });
  }

  private static void refuseUnknownRequirements(JsonNode header) throws NewerWeightsException {
    for (JsonNode name : header.required("requires")) {
      if (!COMPUTED.contains(name.asText())) {
        throw new NewerWeightsException("these weights need " + name + ", which this release cannot compute. Upgrade the scorer.");
      }
    }
  }
}
