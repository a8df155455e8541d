import com.fasterxml.jackson.databind.JsonNode;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.time.Duration;
import java.util.*;
import java.util.zip.CRC32;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Keeps up with a weights topic. One thread polls, and any may read {@code served}. */
final class Follower {
  volatile Weights served;
  private final KafkaConsumer<String, byte[]> consumer;
  private final Map<String, byte[]> chunks = new HashMap<>();
  private Weights tip;
  private long tipChecksum;

  /** Returns once it has read all that the topic holds now. */
  Follower(String servers, String topic) throws IOException {
    Map<String, Object> properties = Map.of(
        "bootstrap.servers", servers,
        "isolation.level", "read_committed", // not Java's default
        "allow.auto.create.topics", false,
        "auto.offset.reset", "earliest");
    consumer = new KafkaConsumer<>(properties, new StringDeserializer(), new ByteArrayDeserializer());
    TopicPartition partition = new TopicPartition(topic, 0);
    consumer.assign(List.of(partition));
    long end = consumer.endOffsets(List.of(partition)).get(partition);
    while (served == null || consumer.position(partition) < end) poll();
  }

  void poll() throws IOException {
    for (ConsumerRecord<String, byte[]> record : consumer.poll(Duration.ofMillis(200))) {
      if (record.value() == null) continue;
      if (record.key().startsWith("chunk/")) chunks.put(record.key(), record.value());
      if (record.key().startsWith("version/")) apply(Features.JSON.readTree(record.value()));
    }
    served = tip;
  }

  /** A version that is damaged, or whose parent was missed, is passed over until a full one. */
  private void apply(JsonNode manifest) throws IOException {
    ByteArrayOutputStream file = new ByteArrayOutputStream();
    for (int index = 0; index < manifest.get("chunks").asInt(); index++) {
      file.write(chunks.getOrDefault("chunk/" + manifest.get("version") + "/" + index, new byte[0]));
    }
    chunks.clear();
    CRC32 checksum = new CRC32();
    checksum.update(file.toByteArray());
    boolean full = manifest.get("parent").isNull();
    boolean follows = tip != null
        && manifest.get("parent").asLong() == tip.version
        && manifest.get("parent_crc32").asLong() == tipChecksum;
    if (checksum.getValue() == manifest.get("crc32").asLong() && (full || follows)) {
      tip = new Weights(file.toByteArray(), full ? null : tip);
      tipChecksum = checksum.getValue();
    }
  }
}
