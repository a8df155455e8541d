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
  /** As the field of an alias: the member is an object that holds more fields of the same record. */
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
    addFields(object, type, record);
    return record;
  }

  private void addFields(JsonNode object, Type type, ObjectNode record) {
    for (Map.Entry<String, JsonNode> member : object.properties()) {
      String name = member.getKey();
      JsonNode value = member.getValue();
      String field = type.members().containsKey(name) ? name : type.aliases().get(name);
      if (field == null) {
        record.set(name, value);
      } else if (!field.equals(SAME_RECORD)) {
        record.set(field, rewritten(value, type.members().get(field)));
      } else if (value.isObject()) {
        addFields(value, type, record);
      } else {
        record.set(name, value);
      }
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
