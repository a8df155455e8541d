package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.Arrays;
import java.util.Map;

/** One version of the model. Never changed, so a call that holds one cannot mix versions. */
record Weights(
    long version,
    long publishedAt,
    Spec spec,
    Shapes shapes,
    Defaults defaults,
    Slates slates,
    Unread unread,
    float bias,
    Table linear,
    Table factors,
    Table corrections,
    History history) {
  static Weights of(WeightsFile full) {
    return of(full, new Table(full.linear()), new Table(full.factors()), new Table(full.corrections()), new Table(full.pasts()));
  }

  Weights with(WeightsFile delta) {
    Table pasts = history.pasts().with(delta.pasts());
    return of(delta, linear.with(delta.linear()), factors.with(delta.factors()), corrections.with(delta.corrections()), pasts);
  }

  /** Whether the model reads any field of an event. Where names cannot tell, it must have a weight for one. */
  boolean readsAny(JsonNode event) {
    if (!unread.readsAll()) return unread.readsAny(event);
    try {
      return spec.fields(event, new Vectors()).stream()
          .filter(field -> !field.value().isPojo()) // a first place, which the event did not give
          .flatMapToLong(field -> Arrays.stream(Features.of(field, spec).keys()))
          .anyMatch(this::has);
    } catch (BadEventException malformed) {
      return false;
    }
  }

  private boolean has(long key) {
    int[] row = new int[Math.max(factors.base().width, 1)];
    return linear.read(key, row) || corrections.read(key, row) || factors.read(key, row);
  }

  private static Weights of(WeightsFile file, Table linear, Table factors, Table corrections, Table pasts) {
    JsonNode header = file.header();
    Spec spec = new Spec(header.get("spec"), header.path("first_places"));
    String each = header.at("/spec/each").textValue();
    Map<String, Type> types = Type.byName(header.path("schema"));
    return new Weights(
        header.get("version").asLong(),
        header.get("published_at").asLong(),
        spec,
        new Shapes(spec.path(), each, new Schema(types)),
        new Defaults(types, spec.positionPaths()),
        new Slates(each, spec.readsAny(Slates.POSITION)),
        new Unread(header, spec),
        file.bias(),
        linear,
        factors,
        corrections,
        new History(pasts, header.path("history_now").asLong()));
  }
}
