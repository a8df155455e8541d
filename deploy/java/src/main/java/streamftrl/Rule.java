package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.ArrayList;
import java.util.List;

/** One entry of the settings' {@code features}: how a field is read. */
final class Rule {
  private static final int DEFAULT_MAX_ITEMS = 32;

  final String kind, separator;
  final boolean isDot, interacts, log, hasResolutions, hasHistory;
  final int maxItems;
  final float[] bounds;
  final List<String> parts = new ArrayList<>();

  /** A missing entry ignores its field, and a missing option has its default. */
  Rule(JsonNode entry) {
    isDot = entry.path("kind").asText().equals("dot");
    kind = isDot ? "number" : entry.path("kind").asText("ignore"); // a dot is read as a number
    separator = entry.path("separator").asText("");
    interacts = !entry.path("linear_only").asBoolean();
    log = entry.path("transform").asText().equals("log");
    hasResolutions = entry.path("transform").asText().equals("auto");
    hasHistory = entry.path("history").asBoolean();
    maxItems = entry.path("max_items").asInt(DEFAULT_MAX_ITEMS);
    bounds = new float[entry.path("buckets").size()];
    for (int at = 0; at < bounds.length; at++) bounds[at] = (float) entry.get("buckets").get(at).asDouble();
    entry.path("of").forEach(part -> parts.add(part.asText()));
  }

  boolean is(String kind) {
    return this.kind.equals(kind);
  }
}
