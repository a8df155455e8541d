import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ArrayNode;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.regex.Pattern;
import net.jpountz.xxhash.XXHashFactory;

/** Turns a sound event into the keys that the trainer learnt, as docs/formats.md describes. */
final class Features {
  record Entry(long key, double value, boolean interacts) {}

  static final ObjectMapper JSON = new ObjectMapper().enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS);

  static List<Entry> of(JsonNode event, JsonNode spec) {
    JsonNode fields = spec.get("fields");
    String path = spec.get("path").asText();
    Map<String, JsonNode> values = new LinkedHashMap<>();
    JsonNode root = path.equals("$") ? event : Paths.find(event, path);
    flatten(root, "", fields, values);
    for (Map.Entry<String, JsonNode> field : fields.properties()) {
      reach(root, field.getKey(), fields, values);
      for (JsonNode part : field.getValue().get("of")) reach(root, part.asText(), fields, values);
    }

    List<Entry> entries = new ArrayList<>();
    values.forEach((name, value) -> add(entries, name, value, rule(fields, name)));
    for (Map.Entry<String, JsonNode> field : fields.properties()) {
      JsonNode parts = field.getValue().get("of");
      ByteBuffer keys = ByteBuffer.allocate(8 * parts.size()).order(ByteOrder.LITTLE_ENDIAN);
      for (JsonNode part : parts) {
        String name = part.asText();
        if (values.containsKey(name)) keys.putLong(category(name, values.get(name), rule(fields, name)));
      }
      if (!parts.isEmpty() && !keys.hasRemaining()) {
        entries.add(new Entry(key(field.getKey(), keys.array()), 1, interacts(field.getValue())));
      }
    }
    return entries;
  }

  /** An array that a path goes into is no feature itself, unless it is listed. */
  private static void reach(JsonNode root, String name, JsonNode fields, Map<String, JsonNode> values) {
    String array = Paths.arrayIn(name);
    if (array == null) return;
    if (!fields.has(array) && values.getOrDefault(array, root).isArray()) values.remove(array);
    JsonNode value = Paths.findAll(root, name);
    if (!value.isMissingNode() && !value.isNull()) values.put(name, value);
  }

  private static void flatten(JsonNode object, String prefix, JsonNode fields, Map<String, JsonNode> values) {
    for (Map.Entry<String, JsonNode> member : object.properties()) {
      String name = prefix + member.getKey();
      JsonNode value = member.getValue();
      if (value.isObject() && !fields.has(name)) flatten(value, name + ".", fields, values);
      else if (!value.isNull()) values.put(name, value);
    }
  }

  private static void add(List<Entry> entries, String name, JsonNode value, JsonNode rule) {
    String kind = rule.path("kind").asText("ignore");
    if (kind.equals("ignore") || kind.equals("cross") || kind.equals("number") && text(value).isEmpty()) return;
    if (kind.equals("number") && rule.get("buckets").isEmpty()) {
      double x = value.asDouble();
      if (rule.get("transform").asText().equals("log")) x = Math.copySign(Math.log1p(Math.abs(x)), x);
      if (x != 0) entries.add(new Entry(key(name, new byte[0]), x, interacts(rule)));
      return;
    }
    if (rule.has("separator") && value.isTextual()) value = split(value.asText(), rule.get("separator").asText());
    Set<Long> keys = new LinkedHashSet<>();
    for (JsonNode item : value.isArray() ? value : List.of(value)) {
      if (!item.isNull() && keys.size() < rule.get("max_items").asInt()) keys.add(category(name, item, rule));
    }
    for (long key : keys) entries.add(new Entry(key, 1 / Math.sqrt(keys.size()), interacts(rule)));
  }

  private static JsonNode split(String text, String separator) {
    ArrayNode items = JSON.createArrayNode();
    for (String piece : text.split(Pattern.quote(separator))) {
      String item = piece.replaceAll("^ +| +\\z", "");
      if (!item.isEmpty()) items.add(item);
    }
    return items;
  }

  private static long category(String name, JsonNode value, JsonNode rule) {
    int reached = 0;
    for (JsonNode bound : rule.path("buckets")) if (bound.floatValue() <= (float) value.asDouble()) reached++;
    String text = rule.path("buckets").isEmpty() ? text(value) : Integer.toString(reached);
    return key(name, text.getBytes(StandardCharsets.UTF_8));
  }

  static String text(JsonNode value) {
    return value.isNumber() ? value.decimalValue().stripTrailingZeros().toPlainString() : value.asText();
  }

  private static JsonNode rule(JsonNode fields, String name) {
    return fields.has(name) ? fields.get(name) : fields.path("*");
  }

  private static boolean interacts(JsonNode rule) {
    return !rule.get("linear_only").asBoolean();
  }

  private static long key(String name, byte[] value) {
    return xxh64(value, xxh64(name.getBytes(StandardCharsets.UTF_8), 0));
  }

  private static long xxh64(byte[] bytes, long seed) {
    return XXHashFactory.safeInstance().hash64().hash(bytes, 0, bytes.length, seed);
  }
}
