package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.Map;

/**
 * Rewrites an event from the JSON of an Avro or Protobuf library into the JSON that the trainer read.
 * It adds no defaults, since a candidate's would replace the context's values.
 */
final class Schema {
  /** As the field of an alias: the member is an object that holds the record's extensions. */
  private static final String SAME_RECORD = "";

  private final Map<String, Type> types;

  Schema(Map<String, Type> types) {
    this.types = types;
  }

  JsonNode rewritten(JsonNode event) {
    return rewritten(event, Type.ROOT);
  }

  private JsonNode rewritten(JsonNode value, String typeName) {
    Type type = types.get(typeName);
    if (type == null || value.isNull()) return value;
    return switch (type.kind()) {
      case "record" -> value.isObject() ? record(value, type) : value;
      case "map" -> value.isObject() ? map(value, type) : value;
      case "array" -> array(value, type);
      case "union" -> union(value, type);
      default -> Scalars.rewritten(value, type);
    };
  }

  private JsonNode record(JsonNode object, Type type) {
    ObjectNode record = Json.TEXT.createObjectNode();
    for (Map.Entry<String, JsonNode> member : object.properties()) {
      JsonNode value = member.getValue();
      String field = type.field(member.getKey());
      if (SAME_RECORD.equals(field) && value.isObject()) {
        addExtensions(member.getKey(), value, type, record);
      } else if (type.members().containsKey(field)) {
        record.set(field, rewritten(value, type.members().get(field)));
      } else {
        record.set(member.getKey(), value);
      }
    }
    return record;
  }

  /** Any other member is dropped, since it must not pass for one of the record's own fields. */
  private void addExtensions(String name, JsonNode object, Type type, ObjectNode record) {
    for (Map.Entry<String, JsonNode> member : object.properties()) {
      String field = type.aliases().get(name + "." + member.getKey());
      if (field != null) record.set(field, rewritten(member.getValue(), type.members().get(field)));
    }
  }

  private JsonNode map(JsonNode object, Type type) {
    ObjectNode map = Json.TEXT.createObjectNode();
    object.forEachEntry((key, value) -> map.set(key, rewritten(value, type.items())));
    return map;
  }

  private JsonNode array(JsonNode value, Type type) {
    if (!value.isArray()) return rewritten(value, type.items()); // such as a slate's item
    ArrayNode array = Json.TEXT.createArrayNode();
    for (JsonNode element : value) array.add(rewritten(element, type.items()));
    return array;
  }

  private JsonNode union(JsonNode value, Type type) {
    if (value.isObject() && value.size() == 1) {
      String branch = value.fieldNames().next();
      if (type.members().containsKey(branch)) return rewritten(value.get(branch), type.members().get(branch));
    }
    return rewritten(value, type.items());
  }
}
