package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.HashMap;
import java.util.Map;

/** One type of the impressions' schema. It refers to the others by their names. See docs/formats.md. */
record Type(
    String kind,
    Map<String, String> members,
    String items,
    Map<String, String> aliases,
    Map<String, JsonNode> defaults,
    int scale) {
  /** The name of the event's own type. */
  static final String ROOT = "";

  /** Reads a header's {@code schema}. */
  static Map<String, Type> byName(JsonNode schema) {
    Map<String, Type> types = new HashMap<>();
    for (Map.Entry<String, JsonNode> entry : schema.properties()) {
      types.put(entry.getKey(), of(entry.getValue()));
    }
    return types;
  }

  boolean is(String kind) {
    return this.kind.equals(kind);
  }

  /** The field that a record's member stands for, or null. */
  String field(String member) {
    return members.containsKey(member) ? member : aliases.get(member);
  }

  private static Type of(JsonNode stored) {
    Map<String, JsonNode> defaults = new HashMap<>();
    stored.path("defaults").forEachEntry(defaults::put);
    return new Type(
        stored.path("kind").asText(),
        texts(stored.path("members")),
        stored.path("items").textValue(),
        texts(stored.path("aliases")),
        defaults,
        stored.path("scale").asInt());
  }

  private static Map<String, String> texts(JsonNode object) {
    Map<String, String> texts = new HashMap<>();
    object.forEachEntry((name, value) -> texts.put(name, value.asText()));
    return texts;
  }
}
