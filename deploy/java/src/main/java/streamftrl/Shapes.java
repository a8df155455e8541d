package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.List;

/**
 * Gives what a caller sends the shape and the form that were learnt. A flat row is put in the
 * features' object, a bare item at the slate's path, and all is rewritten by the schema.
 */
final class Shapes {
  private final Schema schema;
  private final List<String> toFeatures;
  /** Null unless the slate lies within the features. */
  private final List<String> toItem;

  Shapes(String features, String each, Schema schema) {
    this.schema = schema;
    toFeatures = steps(features);
    boolean isWithin = each != null && (features.isEmpty() || each.startsWith(features + "."));
    toItem = isWithin ? steps(each) : null;
  }

  /** An event, a context or a slate. It is wrapped only if the {@code weights} then read it. */
  ObjectNode event(Object event, Weights weights) {
    return shaped(Json.object(Json.tree(event)), toFeatures, weights);
  }

  /** With slates, a candidate may be a bare item. */
  ObjectNode candidate(Object candidate, Weights weights) {
    if (toItem == null) return event(candidate, weights);
    JsonNode item = weights.unread().hasPlainItems() ? Json.item(candidate) : Json.object(Json.tree(candidate));
    return shaped(item, toItem, weights);
  }

  /** Wraps a value in the first steps of a path, up to the first that it has itself. */
  private ObjectNode shaped(JsonNode value, List<String> steps, Weights weights) {
    JsonNode asGiven = schema.rewritten(value);
    boolean isSomething = value.isObject() || value.isValueNode() && !Json.isAbsent(value);
    if (!isSomething) return Json.object(asGiven);
    JsonNode event = asGiven;
    int depth = 0;
    while (depth < steps.size() && !hasStep(event, steps, depth)) {
      depth++;
      event = schema.rewritten(wrapped(value, steps.subList(0, depth)));
    }
    boolean isKept = depth > 0 && weights.readsAny(weights.defaults().added(event));
    return Json.object(isKept ? weights.unread().withoutUnread(event) : asGiven);
  }

  /** Whether what is wrapped in {@code depth} steps has the next, alone or at the start of a dotted name. */
  private static boolean hasStep(JsonNode event, List<String> steps, int depth) {
    JsonNode inner = event;
    for (String outer : steps.subList(0, depth)) inner = inner.path(outer);
    String step = steps.get(depth);
    return inner.has(step) || inner.propertyStream().anyMatch(member -> member.getKey().startsWith(step + "."));
  }

  private static JsonNode wrapped(JsonNode value, List<String> steps) {
    if (steps.isEmpty()) return value;
    return Json.TEXT.createObjectNode().set(steps.get(0), wrapped(value, steps.subList(1, steps.size())));
  }

  /** Nothing is wrapped in a path that goes into an array. */
  private static List<String> steps(String path) {
    return path.isEmpty() || Paths.arrayIn(path) != null ? List.of() : List.of(path.split("\\."));
  }
}
