package streamftrl;

import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.*;
import java.util.zip.CRC32;
import net.jpountz.xxhash.XXHash64;
import net.jpountz.xxhash.XXHashFactory;

/** Writes format 3 from its description: a model with a bias of 0 and one category, {@code site}. */
final class FileBuilder {
  private record Tensor(String dtype, List<Integer> shape, byte[] bytes) {}

  final ObjectNode header;
  private final SortedMap<String, Tensor> tensors = new TreeMap<>();

  FileBuilder(int version, Integer parent) throws IOException {
    header = (ObjectNode) Json.TEXT.readTree("""
        {"format": 3, "requires": ["category"], "published_at": 0, "clock": null, "examples": 0, "encoding": "float32",
         "spec": {"id": ["id"], "each": null, "path": "$", "fields": {"site": {"kind": "category"}}}}""");
    header.put("version", version).put("parent", parent);
    tensors.put("bias", new Tensor("F32", List.of(1), new byte[4]));
    tensors.put("factor_keys", new Tensor("U64", List.of(0), new byte[0]));
    tensors.put("factors", new Tensor("F32", List.of(0, 2), new byte[0]));
    linear(Map.of());
  }

  FileBuilder requires(String name) {
    header.withArrayProperty("requires").add(name);
    return this;
  }

  FileBuilder linear(Map<String, Float> bySite) {
    return rows("linear_keys", "linear", bySite);
  }

  FileBuilder corrections(Map<String, Float> bySite) {
    return requires("corrections").rows("correction_keys", "corrections", bySite);
  }

  FileBuilder tensor(String name, String text) {
    tensors.put(name, new Tensor("U8", List.of(text.length()), text.getBytes(UTF_8)));
    return this;
  }

  byte[] build() {
    CRC32 checksum = new CRC32();
    checksum.update(header.toString().getBytes(UTF_8));
    tensors.forEach((name, tensor) -> {
      checksum.update(name.getBytes(UTF_8));
      checksum.update(tensor.bytes);
    });
    Map<String, Tensor> stored = new TreeMap<>(Comparator.reverseOrder()); // not the checksum's order
    stored.putAll(tensors);
    stored.put("crc32", new Tensor("U32", List.of(1), buffer(4).putInt((int) checksum.getValue()).array()));

    ObjectNode layout = header.objectNode();
    layout.putObject("__metadata__").put("stream_ftrl.weights", header.toString());
    ByteArrayOutputStream body = new ByteArrayOutputStream();
    stored.forEach((name, tensor) -> {
      ObjectNode entry = layout.putObject(name).put("dtype", tensor.dtype).putPOJO("shape", tensor.shape);
      entry.putArray("data_offsets").add(body.size()).add(body.size() + tensor.bytes.length);
      body.writeBytes(tensor.bytes);
    });
    byte[] text = layout.toString().getBytes(UTF_8);
    return buffer(8 + text.length + body.size()).putLong(text.length).put(text).put(body.toByteArray()).array();
  }

  private FileBuilder rows(String keysName, String valuesName, Map<String, Float> bySite) {
    SortedMap<Long, Float> rows = new TreeMap<>(Long::compareUnsigned);
    bySite.forEach((site, value) -> rows.put(hash(site, hash("site", 0)), value));
    ByteBuffer keys = buffer(8 * rows.size()), values = buffer(4 * rows.size());
    rows.keySet().forEach(keys::putLong);
    rows.values().forEach(values::putFloat);
    tensors.put(keysName, new Tensor("U64", List.of(rows.size()), keys.array()));
    tensors.put(valuesName, new Tensor("F32", List.of(rows.size()), values.array()));
    return this;
  }

  private static long hash(String text, long seed) {
    XXHash64 xxh64 = XXHashFactory.safeInstance().hash64();
    return xxh64.hash(ByteBuffer.wrap(text.getBytes(UTF_8)), seed);
  }

  private static ByteBuffer buffer(int size) {
    return ByteBuffer.allocate(size).order(LITTLE_ENDIAN);
  }
}
