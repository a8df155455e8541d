package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;

/** One version of the model. Never changed, so a call that holds one cannot mix versions. */
record Weights(long version, long publishedAt, Spec spec, Slates slates, Unread unread, float bias, Table linear, Table factors, Table corrections) {
  static Weights of(WeightsFile full) {
    return of(full, new Table(full.linear()), new Table(full.factors()), new Table(full.corrections()));
  }

  Weights with(WeightsFile delta) {
    return of(delta, linear.with(delta.linear()), factors.with(delta.factors()), corrections.with(delta.corrections()));
  }

  private static Weights of(WeightsFile file, Table linear, Table factors, Table corrections) {
    JsonNode header = file.header();
    Spec spec = new Spec(header.get("spec"), header.path("first_places"));
    Slates slates = new Slates(header.at("/spec/each").textValue(), spec.readsAny(Slates.POSITION));
    return new Weights(
        header.get("version").asLong(), header.get("published_at").asLong(), spec, slates, new Unread(header, spec),
        file.bias(), linear, factors, corrections);
  }
}
