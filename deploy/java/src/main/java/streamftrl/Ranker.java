package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.*;
import java.util.function.IntFunction;

/**
 * Scores the events of one call, which have most of their fields from one context.
 *
 * <p>A field of the context is hashed and looked up once. The fields that an event keeps
 * are summed once for all events that keep the same. Taking an overridden field back out of
 * one total would be simpler, but a large number would take the other terms' digits with it.
 */
final class Ranker {
  private final Weights weights;
  private final Vectors vectors = new Vectors();
  private final List<Spec.Field> context = new ArrayList<>();
  private final Map<Spec.Field, Integer> places = new HashMap<>();
  private final Map<Integer, Sums> ofField = new HashMap<>();
  private final Map<BitSet, Sums> ofKept = new HashMap<>();

  Ranker(Weights weights, JsonNode event) {
    this.weights = weights;
    try {
      context.addAll(weights.spec().fields(event, vectors));
    } catch (BadEventException incomplete) {
      // Nothing is shared. The candidates may bring the features' object, and are judged as merged.
    }
    vectors.endContext();
    for (Spec.Field field : context) places.put(field, places.size());
  }

  Ranking rank(int size, IntFunction<JsonNode> events) {
    double[] predictions = new double[size];
    String[] reasons = new String[size];
    for (int at = 0; at < size; at++) {
      try {
        predictions[at] = predict(events.apply(at));
      } catch (BadEventException error) {
        predictions[at] = Double.NaN;
        reasons[at] = error.getMessage();
      }
    }
    return new Ranking(weights.version(), predictions, reasons);
  }

  private double predict(JsonNode event) {
    Sums own = new Sums(weights);
    BitSet kept = new BitSet();
    for (Spec.Field field : weights.spec().fields(event, vectors)) {
      Integer place = places.get(field);
      if (place == null) own.add(field);
      else kept.set(place);
    }
    weights.unread().checkEvent(event);
    return own.add(ofKept.computeIfAbsent(kept, this::sum)).prediction();
  }

  /** Hashes on demand, so a bad value in the context fails only the events that keep it. */
  private Sums sum(BitSet kept) {
    Sums sums = new Sums(weights);
    kept.stream().forEach(place -> sums.add(ofField.computeIfAbsent(place, at -> new Sums(weights).add(context.get(at)))));
    return sums;
  }
}
