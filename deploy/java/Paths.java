import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.MissingNode;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Finds the value at a path, as docs/events.md describes. */
final class Paths {
  private static final Pattern INTO_ARRAY = Pattern.compile("\\[(\\d+|\\*|[^\\]=]+=[^\\]]*)\\]|\\.(\\d+|\\*)(?=[.\\[]|$)");
  private static final Pattern ALL_ELEMENTS = Pattern.compile("(?:\\[\\*\\]|\\.\\*)(?:\\.|(?=\\[)|$)");
  private static final Pattern ELEMENT = Pattern.compile("\\[?(\\d{1,9})(?:\\]|(?=[.\\[]|$))|\\[([^\\]=]+)=([^\\]]*)\\]");

  /** The path of the first array that a path goes into, or null. */
  static String arrayIn(String path) {
    Matcher step = INTO_ARRAY.matcher(path);
    return step.find() ? path.substring(0, step.start()) : null;
  }

  /** As {@code find}, and a path over all elements gives an array. */
  static JsonNode findAll(JsonNode root, String path) {
    String[] parts = ALL_ELEMENTS.split(path, 2);
    JsonNode found = find(root, parts[0]);
    if (parts.length == 1) return found;
    ArrayNode items = Features.JSON.createArrayNode();
    for (JsonNode element : found) {
      JsonNode item = find(element, parts[1]);
      if (found.isArray() && !item.isMissingNode()) items.add(item);
    }
    return items;
  }

  static JsonNode find(JsonNode node, String path) {
    if (path.isEmpty()) return node;
    JsonNode next = MissingNode.getInstance();
    int done = 0;
    Matcher step = ELEMENT.matcher(path);
    if (node.isArray() && step.lookingAt()) {
      next = step.group(1) != null ? node.path(Integer.parseInt(step.group(1))) : having(node, step.group(2), step.group(3));
      done = step.end();
    }
    for (Map.Entry<String, JsonNode> member : node.properties()) { // the longest name that fits
      String name = member.getKey();
      if (name.length() >= done && (path.equals(name) || path.startsWith(name + ".") || path.startsWith(name + "["))) {
        next = member.getValue();
        done = name.length();
      }
    }
    return next.isMissingNode() ? next : find(next, path.substring(path.startsWith(".", done) ? done + 1 : done));
  }

  private static JsonNode having(JsonNode array, String key, String value) {
    for (JsonNode element : array) {
      if (element.path(key).isValueNode() && Features.text(element.get(key)).equals(value)) return element;
    }
    return MissingNode.getInstance();
  }
}
