package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.List;
import java.util.zip.CRC32;

/** All that sets formats 1 and 2 apart from format 3. */
final class OldFormats {
  private static final List<String> TENSORS = List.of("bias", "linear_keys", "linear", "factor_keys", "factors");

  static boolean covers(JsonNode header) {
    return header.required("format").asInt() < 3;
  }

  /** Their checksum takes five tensors in a fixed order, without the names. */
  static void addTensors(CRC32 checksum, Tensors tensors) {
    for (String name : TENSORS) checksum.update(tensors.bytes(name));
  }

  /** The header as format 3 has it, as far as a scorer reads it. This release computes all that they can hold. */
  static JsonNode converted(JsonNode old) {
    ObjectNode header = old.deepCopy();
    header.putArray("requires");
    header.withObjectProperty("spec").set("each", header.remove("each"));
    return header;
  }
}
