package streamftrl;

import java.io.IOException;
import java.lang.System.Logger.Level;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** Keeps up with a weights topic in a thread of its own. Any thread may read {@code served}. */
final class Follower {
  private static final System.Logger LOG = System.getLogger("streamftrl");
  private static final Duration POLL = Duration.ofMillis(200);

  volatile Weights served;
  private final KafkaConsumer<String, byte[]> consumer;
  private final TopicPartition partition;
  private final Chain chain = new Chain();
  private final CountDownLatch closed = new CountDownLatch(1);
  private final Thread thread = new Thread(this::keepUp, "stream-ftrl-scorer");
  private String reported;

  /** Returns once it has a version, and has read all that the topic holds. */
  Follower(String topic, Map<String, ?> kafka, Duration timeout) throws IOException {
    Map<String, Object> properties = new HashMap<>(kafka);
    properties.remove("group.id"); // a group's offsets would start it in the middle of a chain
    properties.putAll(Map.of(
        "isolation.level", "read_committed", // not Java's default
        "enable.auto.commit", false,
        "allow.auto.create.topics", false,
        "auto.offset.reset", "earliest"));
    partition = new TopicPartition(topic, 0);
    try {
      consumer = new KafkaConsumer<>(properties, new StringDeserializer(), new ByteArrayDeserializer());
      awaitVersion(timeout);
    } catch (KafkaException error) {
      throw new IOException("cannot follow " + topic + ": " + error.getMessage(), error);
    }
    thread.setDaemon(true);
    thread.start();
  }

  void close() {
    closed.countDown();
    consumer.wakeup();
    try {
      thread.join();
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  private void awaitVersion(Duration timeout) throws IOException {
    long start = System.nanoTime();
    try {
      consumer.assign(List.of(partition));
      while (served == null) {
        if (Duration.ofNanos(System.nanoTime() - start).compareTo(timeout) > 0) {
          String why = Objects.requireNonNullElse(chain.problem, "none are published, or Kafka is away or slow");
          throw new IOException("no weights were read from " + partition.topic() + " in time: " + why);
        }
        if (!poll()) continue;
        if (chain.tooNew) throw new IOException(chain.problem);
        served = chain.tip;
      }
    } finally {
      if (served == null) consumer.close();
    }
  }

  private void keepUp() {
    try (consumer) {
      for (long pause = 0; !closed.await(pause, TimeUnit.SECONDS); ) {
        try {
          pause = 0;
          if (!poll()) continue;
          served = chain.tip;
          report(chain.problem);
        } catch (RuntimeException error) { // serving must go on, whatever has failed
          if (closed.getCount() > 0) report(error.toString());
          pause = 1;
        }
      }
    } catch (InterruptedException interrupted) {
      report("its thread was interrupted");
    }
  }

  /** Whether the end is reached. Before it, the tip may be a version of hours ago. */
  private boolean poll() {
    consumer.poll(POLL).forEach(record -> chain.accept(record.key(), record.value()));
    return consumer.currentLag(partition).orElse(1) <= 0;
  }

  private void report(String problem) {
    if (problem != null && !problem.equals(reported)) {
      LOG.log(Level.WARNING, "keeping version " + served.version() + " of the weights: " + problem);
    }
    reported = problem;
  }
}
