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
  /** Whether that is a newer format, which no later version is likely to mend. */
  boolean tooNew;

  private final Map<String, byte[]> chunks = new HashMap<>();
  private long tipChecksum;

  void accept(String key, byte[] value) {
    if (key == null || value == null) return;
    if (key.startsWith("chunk/")) chunks.put(key, value);
    if (!key.startsWith("version/")) return;
    tooNew = false;
    try {
      JsonNode manifest = Json.TEXT.readTree(value);
      tooNew = WeightsFile.isNewer(manifest);
      WeightsFile.refuseNewer(manifest);
      apply(manifest);
      problem = null;
    } catch (IOException | RuntimeException error) {
      problem = key + " cannot be read: " + error.getMessage();
    }
    chunks.clear();
  }

  private void apply(JsonNode manifest) throws IOException {
    boolean full = manifest.required("parent").isNull();
    boolean follows = tip != null
        && manifest.path("parent").asLong() == tip.version()
        && manifest.path("parent_crc32").asLong() == tipChecksum;
    if (!full && !follows) throw new IOException("its parent was not read");
    byte[] bytes = join(manifest);
    CRC32 checksum = new CRC32();
    checksum.update(bytes);
    if (checksum.getValue() != manifest.required("crc32").asLong()) throw new IOException("its checksum is wrong");
    WeightsFile file = WeightsFile.read(bytes);
    tip = full ? Weights.of(file) : tip.with(file);
    tipChecksum = checksum.getValue();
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
