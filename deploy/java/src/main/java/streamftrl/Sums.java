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
    double x = (float) features.value(); // as the trainer holds it
    float[] row = new float[Math.max(vector.length, 1)];
    for (long key : features.keys()) {
      count++;
      float weight = weights.linear().read(key, row) ? row[0] : 0;
      if (weights.corrections().read(key, row)) weight += row[0]; // the format adds them as floats
      linear += weight * x;
      if (!field.rule().interacts) continue;
      interacting++;
      if (!weights.factors().read(key, row)) continue;
      for (int k = 0; k < vector.length; k++) {
        pairs += vector[k] * row[k] * x;
        vector[k] += row[k] * x;
      }
    }
    return this;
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
