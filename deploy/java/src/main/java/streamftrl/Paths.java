package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.MissingNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Finds or replaces the value at a path, as docs/events.md describes. */
final class Paths {
  private static final Pattern INTO_ARRAY = Pattern.compile("\\[(\\d+|\\*|[^\\]=]+=[^\\]]*)\\]|\\.(\\d+|\\*)(?=[.\\[]|$)");
  private static final Pattern ALL_ELEMENTS = Pattern.compile("(?:\\[\\*\\]|\\.\\*)(?:\\.|(?=\\[)|$)");
  private static final Pattern ELEMENT = Pattern.compile("\\[?(\\d{1,9})(?:\\]|(?=[.\\[]|$))|\\[([^\\]=]+)=([^\\]]*)\\]");
  private static final Pattern FIRST_STEP = Pattern.compile("(\\[[^\\]]*\\]|[^.\\[]*)\\.?");

  /** The way to a child: a member's name, or else an element's index. It uses up {@code length} of the path. */
  private record Step(String name, int index, int length) {
    JsonNode from(JsonNode node) {
      return name != null ? node.path(name) : node.path(index);
    }

    String rest(String path) {
      return path.substring(path.startsWith(".", length) ? length + 1 : length);
    }
  }

  /** The path of the first array that a path goes into, or null. */
  static String arrayIn(String path) {
    Matcher step = INTO_ARRAY.matcher(path);
    return step.find() ? path.substring(0, step.start()) : null;
  }

  /** A name, an index, or what stands in brackets with them. */
  static String firstStep(String path) {
    return FIRST_STEP.matcher(path).results().findFirst().orElseThrow().group(1);
  }

  static String afterFirstStep(String path) {
    return FIRST_STEP.matcher(path).replaceFirst("");
  }

  static boolean isIntoArray(String step) {
    return ELEMENT.matcher(step).matches();
  }

  static boolean isWithin(String path, String parent) {
    int end = parent.length();
    return path.startsWith(parent) && (end == path.length() || path.charAt(end) == '.' || path.charAt(end) == '[');
  }

  /** As {@code find}, and a path over all elements gives an array. */
  static JsonNode findAll(JsonNode root, String path) {
    String[] parts = ALL_ELEMENTS.split(path, 2);
    JsonNode found = find(root, parts[0]);
    if (parts.length == 1) return found;
    if (!found.isArray()) return MissingNode.getInstance();
    ArrayNode items = Json.TEXT.createArrayNode();
    for (JsonNode element : found) items.add(find(element, parts[1]));
    return items;
  }

  static JsonNode find(JsonNode node, String path) {
    if (path.isEmpty() || node.isMissingNode()) return node;
    Step step = step(node, path);
    return find(step.from(node), step.rest(path));
  }

  /** A copy with another value at a path that exists. All that is off the path is shared. */
  static JsonNode with(JsonNode node, String path, JsonNode value) {
    return beside(node, path, "", value);
  }

  /** As {@code with}, but the value goes in a member whose name is that at the path and {@code suffix}. */
  static JsonNode beside(JsonNode node, String path, String suffix, JsonNode value) {
    Step step = step(node, path);
    String rest = step.rest(path);
    JsonNode child = rest.isEmpty() ? value : beside(step.from(node), rest, suffix, value);
    if (node instanceof ObjectNode object) {
      return object.objectNode().<ObjectNode>setAll(object).set(rest.isEmpty() ? step.name + suffix : step.name, child);
    }
    ArrayNode copy = Json.TEXT.createArrayNode().addAll((ArrayNode) node);
    copy.set(step.index, child);
    return copy;
  }

  private static Step step(JsonNode node, String path) {
    Step best = new Step(null, -1, 0);
    if (node.isArray()) {
      Matcher element = ELEMENT.matcher(path);
      if (!element.lookingAt()) return best;
      String index = element.group(1);
      return new Step(null, index != null ? Integer.parseInt(index) : having(node, element.group(2), element.group(3)), element.end());
    }
    for (Map.Entry<String, JsonNode> member : node.properties()) { // the longest name that fits
      String name = member.getKey();
      int end = name.length();
      if (isWithin(path, name) && end >= best.length) best = new Step(name, -1, end);
    }
    return best;
  }

  private static int having(JsonNode array, String key, String value) {
    for (int index = 0; index < array.size(); index++) {
      JsonNode found = array.get(index).path(key);
      if (found.isValueNode() && !Json.isAbsent(found) && Json.spelling(found).equals(value)) return index;
    }
    return -1;
  }
}
