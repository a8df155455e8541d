package streamftrl;

/** The terms of the logit for some of an event's fields. Sums of separate fields can be joined. */
final class Sums {
  private static final int MAX_FEATURES = 4096, MAX_LOGIT = 16;

  private final Weights weights;
  /** Σ v[i] x[i], which a further feature pairs with. */
  private final double[] vector;
  private double linear, pairs;
  private int count, interacting;

  Sums(Weights weights) {
    this.weights = weights;
    vector = new double[weights.factors().base().width];
  }

  Sums add(Spec.Field field) {
    Features features = Features.of(field, weights.spec());
    long[] keys = features.keys();
    Rule rule = field.rule();
    addTerms(keys, (float) features.value(), rule.interacts); // as the trainer holds the value
    count += keys.length;
    if (rule.interacts) interacting += keys.length;
    // A history always interacts, and is in neither count.
    if (rule.hasHistory && keys.length > 0) addTerms(weights.history().keys(field.name(), keys[0]), 1, true);
    return this;
  }

  private void addTerms(long[] keys, double x, boolean interacts) {
    int[] row = new int[Math.max(vector.length, 1)];
    for (long key : keys) {
      float weight = weights.linear().read(key, row) ? Float.intBitsToFloat(row[0]) : 0;
      if (weights.corrections().read(key, row)) weight += Float.intBitsToFloat(row[0]); // the format adds them as floats
      linear += weight * x;
      if (!interacts || !weights.factors().read(key, row)) continue;
      for (int k = 0; k < vector.length; k++) {
        float factor = Float.intBitsToFloat(row[k]);
        pairs += vector[k] * factor * x;
        vector[k] += factor * x;
      }
    }
  }

  Sums add(Sums other) {
    for (int k = 0; k < vector.length; k++) {
      pairs += vector[k] * other.vector[k];
      vector[k] += other.vector[k];
    }
    linear += other.linear;
    pairs += other.pairs;
    count += other.count;
    interacting += other.interacting;
    return this;
  }

  double prediction() {
    if (count > MAX_FEATURES) throw new BadEventException("the event has more than " + MAX_FEATURES + " features");
    double logit = weights.bias() + linear + pairs / Math.max(interacting, 1);
    return 1 / (1 + Math.exp(-Math.max(-MAX_LOGIT, Math.min(MAX_LOGIT, logit))));
  }
}
