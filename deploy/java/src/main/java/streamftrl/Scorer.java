package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;

/**
 * Predicts clicks from published weights. Any number of threads may call it, and each call uses one
 * version from start to end.
 *
 * <p>An event, a context or a candidate is a {@code Map}, a Jackson {@code JsonNode}, or JSON as a
 * {@code String} or {@code byte[]}. It has the shape that was learnt, or holds the features alone. If
 * the impressions were Avro or Protobuf, it may be in that format's own JSON.
 */
public final class Scorer implements AutoCloseable {
  private final Supplier<Weights> served;
  private final Runnable stop;

  private Scorer(Supplier<Weights> served, Runnable stop) {
    this.served = served;
    this.stop = stop;
  }

  /** Reads a file from {@code snapshots export} or {@code replay --weights-out}. */
  public static Scorer load(Path path) throws IOException {
    WeightsFile file = WeightsFile.read(Files.readAllBytes(path));
    if (file.isDelta()) throw new IOException(path + " holds a delta, and only a full version can be loaded");
    return of(Weights.of(file));
  }

  static Scorer of(Weights weights) {
    return new Scorer(() -> weights, () -> {});
  }

  /** As the other {@code follow}, and waits for a minute. */
  public static Scorer follow(String topic, Map<String, ?> kafka) throws IOException {
    return follow(topic, kafka, Duration.ofMinutes(1));
  }

  /**
   * Waits for a version, then follows the topic in the background. {@code kafka} holds a consumer's
   * properties. While Kafka is away, the last version stays in use.
   */
  public static Scorer follow(String topic, Map<String, ?> kafka, Duration timeout) throws IOException {
    Follower follower = new Follower(topic, kafka, timeout);
    return new Scorer(() -> follower.served, follower::close);
  }

  /**
   * The chance of a click.
   *
   * @throws BadEventException if the event is malformed, or none of its fields is a feature
   */
  public double predict(Object event) {
    Weights weights = served.get();
    Sums sums = new Sums(weights);
    JsonNode given = weights.shapes().event(event, weights);
    JsonNode item = weights.slates().onlyItem(weights.defaults().added(given));
    weights.spec().fields(item, new Vectors()).forEach(sums::add);
    weights.unread().checkEvent(item);
    return sums.prediction();
  }

  /**
   * What {@code predict} gives for each candidate, merged over the context. A candidate's member
   * replaces the context's, unless both are objects, so a null takes the context's member away.
   * With slates, a candidate may be a bare item. A bad candidate gets NaN and a reason, and the
   * others are answered.
   *
   * @throws BadEventException if the context is no JSON object
   */
  public Ranking rank(Object context, List<?> candidates) {
    Weights weights = served.get();
    ObjectNode shared = weights.shapes().event(context, weights);
    Object[] each = candidates.toArray();
    Ranker ranker = new Ranker(weights, weights.defaults().added(shared));
    return ranker.rank(each.length, at -> {
      ObjectNode candidate = weights.shapes().candidate(each[at], weights);
      ObjectNode merged = Json.merged(shared, candidate);
      JsonNode event = weights.defaults().added(merged, candidate);
      // A candidate's only features may be its defaults.
      JsonNode own = event == merged ? candidate : Json.merged(Json.beyond(event, merged), candidate);
      weights.unread().checkCandidate(shared, own);
      return weights.slates().onlyItem(event);
    });
  }

  /**
   * Scores each item of a slate as it is logged. An event that is no slate gets one answer.
   *
   * @throws BadEventException if the slate is no JSON object, or has over 1,000 items
   */
  public Ranking rank(Object slate) {
    Weights weights = served.get();
    Slates slates = weights.slates();
    JsonNode event = weights.defaults().added(weights.shapes().event(slate, weights));
    return new Ranker(weights, slates.context(event)).rank(slates.size(event), at -> slates.item(event, at));
  }

  /** The number under which the weights were published, or 0 if they never were. */
  public long version() {
    return served.get().version();
  }

  /** The time since the weights were published or exported. */
  public Duration age() {
    return Duration.ofMillis(System.currentTimeMillis() - served.get().publishedAt());
  }

  /** Stops following. The last version can still be used. */
  @Override
  public void close() {
    stop.run();
  }
}
