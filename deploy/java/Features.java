import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.*;
import net.jpountz.xxhash.XXHashFactory;

/** Turns a sound event into the keys that the trainer learnt, as docs/formats.md describes. */
final class Features {
  record Entry(long key, double value, boolean interacts) {}

  static final ObjectMapper JSON = new ObjectMapper().enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS);

  static List<Entry> of(JsonNode event, JsonNode spec) {
    JsonNode fields = spec.get("fields");
    String path = spec.get("path").asText();
    Map<String, JsonNode> values = new LinkedHashMap<>();
    flatten(path.equals("$") ? event : event.at("/" + path.replace('.', '/')), "", fields, values);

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
    Set<Long> keys = new LinkedHashSet<>();
    for (JsonNode item : value.isArray() ? value : List.of(value)) {
      if (!item.isNull() && keys.size() < rule.get("max_items").asInt()) keys.add(category(name, item, rule));
    }
    for (long key : keys) entries.add(new Entry(key, 1 / Math.sqrt(keys.size()), interacts(rule)));
  }

  private static long category(String name, JsonNode value, JsonNode rule) {
    int reached = 0;
    for (JsonNode bound : rule.path("buckets")) if (bound.floatValue() <= (float) value.asDouble()) reached++;
    String text = rule.path("buckets").isEmpty() ? text(value) : Integer.toString(reached);
    return key(name, text.getBytes(StandardCharsets.UTF_8));
  }

  private static String text(JsonNode value) {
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
