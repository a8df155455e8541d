package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.*;
import java.util.zip.CRC32;

/** Puts versions together from the records of a weights topic, in their order. Does no I/O. */
final class Chain {
  /** The last whole version, or null. */
  Weights tip;
  /** Why the last manifest did not give the tip, or null if it did. */
  String problem;
  /** Whether that is a newer format or an unknown requirement, which no later version is likely to mend. */
  boolean tooNew;

  private final Map<String, byte[]> chunks = new HashMap<>();
  private long tipChecksum;

  void accept(String key, byte[] value) {
    if (key == null || value == null) return;
    if (key.startsWith("chunk/")) chunks.put(key, value);
    if (!key.startsWith("version/")) return;
    try {
      JsonNode manifest = Json.TEXT.readTree(value);
      WeightsFile.refuseNewer(manifest);
      // A delta of a refused version keeps that reason, which says more than a missing parent.
      if (!tooNew || isFull(manifest) || followsTip(manifest)) apply(manifest);
    } catch (IOException | RuntimeException error) {
      tooNew = error instanceof NewerWeightsException;
      problem = key + " cannot be read: " + error.getMessage();
    }
    chunks.clear();
  }

  private static boolean isFull(JsonNode manifest) {
    return manifest.required("parent").isNull();
  }

  private boolean followsTip(JsonNode manifest) {
    return tip != null
        && manifest.path("parent").asLong() == tip.version()
        && manifest.path("parent_crc32").asLong() == tipChecksum;
  }

  private void apply(JsonNode manifest) throws IOException {
    if (!isFull(manifest) && !followsTip(manifest)) throw new IOException("its parent was not read");
    byte[] bytes = join(manifest);
    CRC32 checksum = new CRC32();
    checksum.update(bytes);
    if (checksum.getValue() != manifest.required("crc32").asLong()) throw new IOException("its checksum is wrong");
    WeightsFile file = WeightsFile.read(bytes);
    tip = isFull(manifest) ? Weights.of(file) : tip.with(file);
    tipChecksum = checksum.getValue();
    problem = null;
    tooNew = false;
  }

  private byte[] join(JsonNode manifest) throws IOException {
    List<byte[]> parts = new ArrayList<>();
    for (int index = 0; index < manifest.required("chunks").asInt(); index++) {
      byte[] chunk = chunks.get("chunk/" + manifest.get("version") + "/" + index);
      if (chunk == null) throw new IOException("a chunk is missing");
      parts.add(chunk);
    }
    ByteBuffer file = ByteBuffer.allocate(parts.stream().mapToInt(part -> part.length).sum());
    parts.forEach(file::put);
    return file.array();
  }
}
