package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.DoubleNode;
import com.fasterxml.jackson.databind.node.MissingNode;
import com.fasterxml.jackson.databind.node.POJONode;
import java.util.*;
import java.util.function.BiConsumer;

/** The feature spec that travels with the weights. Picks an event's fields, and hashes nothing. */
final class Spec {
  /** Equal fields give equal features. A cross's value is the array of its parts' values. */
  record Field(String name, Rule rule, JsonNode value) {}

  /** The value of a position that is filled in: its key, since a spelling is not always known. */
  record FirstPlace(long key) {}

  private static final int MAX_NAME = 1024;

  private final String path;
  private final Rule others;
  private final Map<String, Rule> listed = new LinkedHashMap<>(), crosses = new LinkedHashMap<>(), dots = new LinkedHashMap<>();
  private final Set<String> multiplied = new HashSet<>();
  private final Set<String> crossed = new HashSet<>(), intoArrays = new LinkedHashSet<>(), entered = new HashSet<>();
  private final List<Field> firstPlaces = new ArrayList<>();

  Spec(JsonNode spec, JsonNode places) {
    path = spec.get("path").asText().equals("$") ? "" : spec.get("path").asText();
    others = new Rule(spec.get("fields").path("*"));
    for (Map.Entry<String, JsonNode> entry : spec.get("fields").properties()) {
      Rule rule = new Rule(entry.getValue());
      if (!entry.getKey().equals("*")) (rule.is("cross") ? crosses : rule.isDot ? dots : listed).put(entry.getKey(), rule);
      (rule.isDot ? multiplied : crossed).addAll(rule.parts);
    }
    // A part that is not listed is a category, unless "*" has buckets.
    Rule ofParts = others.is("number") && others.bounds.length == 0 ? new Rule(MissingNode.getInstance()) : others;
    crossed.forEach(part -> listed.putIfAbsent(part, ofParts));
    multiplied.forEach(part -> listed.putIfAbsent(part, others));
    for (Map.Entry<String, JsonNode> place : places.properties()) {
      listed.putIfAbsent(place.getKey(), others);
      FirstPlace first = new FirstPlace(Long.parseUnsignedLong(place.getValue().asText(), 16));
      firstPlaces.add(new Field(place.getKey(), rule(place.getKey()), new POJONode(first)));
    }
    for (String name : listed.keySet()) {
      String array = Paths.arrayIn(name);
      if (array != null) intoArrays.add(name);
      if (array != null && !listed.containsKey(array)) entered.add(array);
    }
  }

  /** The path of the features' object, which is empty if that is the event. */
  String path() {
    return path;
  }

  /** The paths of the positions that are filled in, from the event's top. */
  List<String> positionPaths() {
    String prefix = path.isEmpty() ? "" : path + ".";
    return firstPlaces.stream().map(first -> prefix + first.name).toList();
  }

  Rule rule(String name) {
    return listed.getOrDefault(name, others);
  }

  boolean isCrossed(String name) {
    return crossed.contains(name);
  }

  /** The fields of an event that are read by name, as features or as parts of one. */
  List<String> inputs() {
    return listed.keySet().stream().filter(this::isRead).toList();
  }

  boolean readsAny(String suffix) {
    return inputs().stream().anyMatch(name -> name.endsWith(suffix));
  }

  Set<Field> fields(JsonNode event, Vectors vectors) {
    JsonNode root = Paths.find(event, path);
    if (!root.isObject()) throw new BadEventException("the object that holds the features is missing, or is no object");
    Set<Field> fields = new LinkedHashSet<>();
    Map<String, float[]> arrays = new HashMap<>();
    BiConsumer<String, JsonNode> add = (name, value) -> {
      if (Json.isAbsent(value) || !isRead(name) || multiplied.contains(name) && value.isArray() && value.isEmpty()) return;
      if (multiplied.contains(name)) arrays.put(name, vectors.read(name, value));
      else fields.add(new Field(name, rule(name), value));
    };
    flatten(root, "", add);
    for (String name : intoArrays) add.accept(name, Paths.findAll(root, name));
    dots.forEach((name, rule) -> {
      double product = Vectors.dot(name, arrays.get(rule.parts.get(0)), arrays.get(rule.parts.get(1)));
      if (!Double.isNaN(product)) fields.add(new Field(name, rule, DoubleNode.valueOf(product)));
    });
    for (Field first : firstPlaces) {
      if (fields.stream().noneMatch(field -> field.name.equals(first.name) && !Features.isBlank(field))) fields.add(first);
    }
    if (!crosses.isEmpty()) addCrosses(fields);
    return fields;
  }

  private void flatten(JsonNode object, String prefix, BiConsumer<String, JsonNode> add) {
    for (Map.Entry<String, JsonNode> member : object.properties()) {
      String name = prefix.isEmpty() ? member.getKey() : prefix + member.getKey();
      JsonNode value = member.getValue();
      if (name.length() > MAX_NAME) throw new BadEventException("a field's name is over " + MAX_NAME + " characters");
      if (value.isObject() && !listed.containsKey(name)) flatten(value, name + ".", add);
      // An array that a path goes into is no feature itself, unless it is listed.
      else if (!(value.isArray() && entered.contains(name))) add.accept(name, value);
    }
  }

  private boolean isRead(String name) {
    return !rule(name).is("ignore") && !dots.containsKey(name) || isCrossed(name) || multiplied.contains(name);
  }

  private void addCrosses(Set<Field> fields) {
    Map<String, JsonNode> values = new HashMap<>();
    for (Field field : fields) if (isCrossed(field.name)) values.put(field.name, field.value);
    crosses.forEach((name, rule) -> {
      ArrayNode parts = Json.TEXT.createArrayNode();
      for (String part : rule.parts) if (values.containsKey(part)) parts.add(values.get(part));
      if (parts.size() == rule.parts.size()) fields.add(new Field(name, rule, parts));
    });
  }
}
