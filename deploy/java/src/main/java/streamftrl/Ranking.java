package streamftrl;

/** The answers to one call of {@code rank}, in the order of the candidates. */
public final class Ranking {
  private final long version;
  private final double[] predictions;
  private final String[] reasons;

  Ranking(long version, double[] predictions, String[] reasons) {
    this.version = version;
    this.predictions = predictions;
    this.reasons = reasons;
  }

  /** The version of the weights that gave all the predictions. */
  public long version() {
    return version;
  }

  public int size() {
    return predictions.length;
  }

  /** The chance of a click, or NaN for a bad candidate. */
  public double prediction(int candidate) {
    return predictions[candidate];
  }

  /** Why the candidate has no prediction, or null if it has one. */
  public String reason(int candidate) {
    return reasons[candidate];
  }
}
