package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.*;
import java.util.function.BiPredicate;

/**
 * Refuses the events and candidates of which the model reads nothing, though they hold something.
 * It goes by the names of fields alone, so new values are sound, and so is an empty event.
 */
final class Unread {
  private static final int NAMED = 3, LONGEST_NAME = 60;

  private final String path, each, item;
  /** The name of the slate among the features, or null. */
  private final String slate;
  private final Set<String> names = new HashSet<>(), harmless = new HashSet<>();
  private final Set<Long> learnt = new HashSet<>(), wanted = new HashSet<>();
  private final Set<String> positions = new HashSet<>();
  private final boolean readsAll;

  Unread(JsonNode header, Spec spec) {
    path = spec.path();
    each = header.at("/spec/each").textValue();
    header.path("learnt_fields").forEach(id -> learnt.add(id.asLong()));
    JsonNode entries = header.at("/spec/fields"), places = header.path("first_places");
    readsAll = learnt.isEmpty() && !new Rule(entries.path("*")).is("ignore");
    for (Map.Entry<String, JsonNode> entry : entries.properties()) {
      Rule rule = new Rule(entry.getValue());
      if (rule.is("ignore")) harmless.add(entry.getKey());
      if (!rule.parts.isEmpty()) learnt.remove(Features.fieldId(entry.getKey()));
    }
    for (Map.Entry<String, JsonNode> place : places.properties()) {
      harmless.add(place.getKey());
      positions.add(place.getKey());
      learnt.remove(Features.fieldId(place.getKey()));
    }
    for (String name : spec.inputs()) {
      boolean isPosition = places.has(name) || name.endsWith(Slates.POSITION);
      (isPosition ? positions : names).add(name);
    }
    wanted.addAll(learnt);
    for (String name : names) wanted.remove(Features.fieldId(name));
    for (String name : names) wanted.add(Features.fieldId(Objects.requireNonNullElse(Paths.arrayIn(name), name)));

    // A slate's context is always there, so each item needs a field of its own.
    String prefix = path.isEmpty() ? "" : path + ".";
    slate = each != null && each.startsWith(prefix) ? each.substring(prefix.length()) : null;
    item = slate != null && holdsAny(slate, names) ? slate : null;
  }

  /** Whether any name may be a feature's, since the weights do not list what they have learnt. */
  boolean readsAll() {
    return readsAll;
  }

  /** Whether an event has a field that the model reads by name. Here a position counts, and so does a slate. */
  boolean readsAny(JsonNode event) {
    return anyField(Paths.find(event, path), "", (name, value) -> isReadOrPlaced(name));
  }

  /** A bare event has no other place for a bid or an id, which "*" would take. So it keeps only what is read by name. */
  JsonNode withoutUnread(JsonNode event) {
    if (learnt.isEmpty()) return event;
    JsonNode features = withoutUnread(Paths.find(event, path), "");
    return path.isEmpty() ? features : Paths.with(event, path, features);
  }

  private JsonNode withoutUnread(JsonNode object, String prefix) {
    ObjectNode kept = Json.TEXT.createObjectNode();
    object.forEachEntry((member, value) -> {
      if (value.isObject()) kept.set(member, withoutUnread(value, prefix + member + "."));
      else if (isReadOrPlaced(prefix + member)) kept.set(member, value);
    });
    return kept;
  }

  private boolean isReadOrPlaced(String name) {
    return isRead(name) || positions.contains(name) || name.equals(slate);
  }

  /** Whether the model reads a slate's items as values, such as ids, and not as objects. */
  boolean hasPlainItems() {
    return slate != null && (names.contains(slate) || learnt.contains(Features.fieldId(slate)));
  }

  void checkEvent(JsonNode event) {
    JsonNode features = Paths.find(event, path);
    boolean hasItem = item != null && anyField(features, "", (name, value) -> Paths.isWithin(name, item));
    refuse(strays(features, hasItem ? item : null));
  }

  void checkCandidate(JsonNode context, JsonNode candidate) {
    if (each != null && Paths.find(candidate, each).isArray()) return; // its item is judged as an event
    JsonNode features = Paths.find(candidate, path);
    if (features.isMissingNode() && anyField(candidate, "", (name, value) -> true)) {
      throw new BadEventException("it has no '" + path + "', the object that holds the features");
    }
    List<String> strays = strays(features, null);
    if (!strays.isEmpty() && leavesSomeOut(context)) refuse(strays);
  }

  /** If it does not, the model has nothing to ask of a candidate. */
  private boolean leavesSomeOut(JsonNode context) {
    Set<Long> left = new HashSet<>(wanted);
    anyField(Paths.find(context, path), "", (name, value) -> left.remove(Features.fieldId(name)) && left.isEmpty());
    return !left.isEmpty();
  }

  /** The fields that are not read, or none if any is. With a {@code parent}, only those within it count. */
  private List<String> strays(JsonNode features, String parent) {
    List<String> strays = new ArrayList<>();
    boolean sound = readsAll || anyField(features, "", (name, value) -> {
      if (parent != null && !Paths.isWithin(name, parent)) return false;
      if (isRead(name)) return true;
      boolean meant = name.endsWith(Slates.POSITION) || harmless.stream().anyMatch(other -> Paths.isWithin(name, other));
      if (!meant && !Json.isAbsent(value)) strays.add("'" + name.substring(0, Math.min(name.length(), LONGEST_NAME)) + "'");
      return false;
    });
    return sound ? List.of() : strays;
  }

  private boolean isRead(String name) {
    return names.contains(name) || learnt.contains(Features.fieldId(name)) || holdsAny(name, names);
  }

  private static boolean holdsAny(String name, Set<String> paths) {
    return paths.stream().anyMatch(path -> Paths.isWithin(path, name));
  }

  private static void refuse(List<String> strays) {
    if (strays.isEmpty()) return;
    String found = String.join(", ", strays.subList(0, Math.min(strays.size(), NAMED)));
    throw new BadEventException("none of its fields is a feature of the model (it has " + found + ")");
  }

  /** Tries the fields by their dotted names. An array is one field, and an object is none. */
  private static boolean anyField(JsonNode object, String prefix, BiPredicate<String, JsonNode> test) {
    for (Map.Entry<String, JsonNode> member : object.properties()) {
      String name = prefix.isEmpty() ? member.getKey() : prefix + member.getKey();
      JsonNode value = member.getValue();
      if (value.isObject() ? anyField(value, name + ".", test) : test.test(name, value)) return true;
    }
    return false;
  }
}
