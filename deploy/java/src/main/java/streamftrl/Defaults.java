package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/** Gives the fields that a rewritten event leaves out the values that the trainer read in them. */
final class Defaults {
  private final Map<String, Type> types;
  /** The types with a default somewhere within. Any other value is shared, and not walked. */
  private final Set<String> holders = new HashSet<>();

  /** {@code positions} are paths from the event's top. They get no default, since they get the first place. */
  Defaults(Map<String, Type> schema, List<String> positions) {
    types = new HashMap<>(schema);
    for (String path : positions) {
      types.put(Type.ROOT, types.get(without(Type.ROOT, path)));
    }
    types.values().removeIf(Objects::isNull);
    int found;
    do {
      found = holders.size();
      types.forEach(this::noteHolder);
    } while (holders.size() > found);
  }

  JsonNode added(JsonNode event) {
    return added(event, event);
  }

  /** {@code own} is the part of the event that is not from a context. Defaults must not hide that it is foreign. */
  JsonNode added(JsonNode event, JsonNode own) {
    if (holders.isEmpty()) return event;
    boolean isForeign = !hasNamedValue(own, Type.ROOT) && hasValue(own);
    return isForeign ? event : added(event, Type.ROOT);
  }

  private boolean hasNamedValue(JsonNode value, String typeName) {
    Type type = types.get(typeName);
    if (type == null || type.is("map") || !value.isObject() || value.isEmpty()) return !value.isNull();
    if (!type.is("record")) return hasNamedValue(value, type.items());
    for (Map.Entry<String, JsonNode> member : value.properties()) {
      String inner = type.members().get(member.getKey());
      if (inner != null && hasNamedValue(member.getValue(), inner)) return true;
    }
    return false;
  }

  private static boolean hasValue(JsonNode value) {
    if (!value.isObject() || value.isEmpty()) return !value.isNull();
    return value.valueStream().anyMatch(Defaults::hasValue);
  }

  private JsonNode added(JsonNode value, String typeName) {
    if (!holders.contains(typeName) || !value.isContainerNode()) return value;
    Type type = types.get(typeName);
    return switch (type.kind()) {
      case "record" -> value.isObject() ? record(value, type) : value;
      case "map" -> value.isObject() ? map(value, type) : value;
      case "array" -> value.isArray() ? array(value, type) : added(value, type.items());
      default -> added(value, type.items()); // a union, which has lost its wrapper
    };
  }

  private JsonNode record(JsonNode object, Type type) {
    ObjectNode record = Json.TEXT.createObjectNode();
    object.forEachEntry((name, value) -> record.set(name, added(value, type.members().get(name))));
    type.defaults().forEach((name, value) -> {
      boolean isSet = isFloat(type.members().get(name)) ? record.has(name) : record.hasNonNull(name);
      if (!isSet) record.set(name, value);
    });
    return record;
  }

  /** The null of such a type stands for NaN, and so is a value. */
  private boolean isFloat(String typeName) {
    Type type = types.get(typeName);
    return type != null && (type.is("float") || type.is("double"));
  }

  private JsonNode map(JsonNode object, Type type) {
    ObjectNode map = Json.TEXT.createObjectNode();
    object.forEachEntry((key, value) -> map.set(key, added(value, type.items())));
    return map;
  }

  private JsonNode array(JsonNode elements, Type type) {
    ArrayNode array = Json.TEXT.createArrayNode();
    for (JsonNode element : elements) array.add(added(element, type.items()));
    return array;
  }

  private void noteHolder(String name, Type type) {
    List<String> within = new ArrayList<>();
    within.add(type.items());
    if (type.is("record")) within.addAll(type.members().values());
    if (!type.defaults().isEmpty() || within.stream().anyMatch(holders::contains)) holders.add(name);
  }

  /**
   * Adds a copy of a type that has no default at the path, and returns its name. Other fields may
   * have the same type, and they keep theirs.
   */
  private String without(String typeName, String path) {
    Type type = types.get(typeName);
    if (type == null || path.isEmpty()) return typeName;
    Map<String, String> members = new HashMap<>(type.members());
    Map<String, JsonNode> defaults = new HashMap<>(type.defaults());
    String items = type.items();
    String step = Paths.firstStep(path);
    String rest = Paths.afterFirstStep(path);
    switch (type.kind()) {
      case "record" -> {
        defaults.remove(path);
        members.computeIfPresent(step, (field, inner) -> without(inner, rest));
      }
      case "map" -> items = without(items, rest);
      case "array" -> items = without(items, Paths.isIntoArray(step) ? rest : path);
      default -> items = without(items, path);
    }
    String name = typeName + " without " + path;
    types.put(name, new Type(type.kind(), members, items, type.aliases(), defaults, type.scale()));
    return name;
  }
}
