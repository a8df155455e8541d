package streamftrl;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.POJONode;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.*;
import java.util.regex.Pattern;
import net.jpountz.xxhash.XXHash64;
import net.jpountz.xxhash.XXHashFactory;

/** What one field gives: the keys that the trainer learnt, all with one value. See docs/formats.md. */
record Features(double value, long... keys) {
  private static final Features NONE = new Features(0);
  private static final XXHash64 XXH64 = XXHashFactory.safeInstance().hash64();
  private static final Pattern DECIMAL = Pattern.compile("-?(?:0|[1-9]\\d*+)(?:\\.\\d++)?(?:[eE][+-]?\\d++)?");
  private static final double MAX_NUMBER = 1e15;
  private static final int[] SHIFTS = {24, 22, 20, 17, 14};
  private static final int CROSSED_RESOLUTION = 1;

  static Features of(Spec.Field field, Spec spec) {
    String name = field.name();
    Rule rule = field.rule();
    JsonNode value = field.value();
    if (rule.is("cross")) return cross(name, rule, value, spec);
    if (value.isObject() || value.isArray() && (rule.is("number") || spec.isCrossed(name))) throw misfit(name);
    if (rule.is("ignore")) return NONE; // it is read for a cross alone
    if (rule.is("number") && rule.bounds.length == 0) return number(name, rule, value);
    if (value.isArray()) return list(name, rule, items(name, value));
    if (Json.isText(value) && !rule.separator.isEmpty()) return list(name, rule, split(Json.text(value), rule.separator));
    return category(name, rule, value);
  }

  /** Whether a value that is there says nothing. */
  static boolean isBlank(Spec.Field field) {
    JsonNode value = field.value();
    if (value.isArray()) return items(field.name(), value).isEmpty();
    return field.rule().bounds.length > 0 && Json.isText(value) && Double.isNaN(parse(field.name(), value));
  }

  /** The low half of the hash of a field's name. */
  static long fieldId(String name) {
    byte[] text = name.getBytes(UTF_8);
    return XXH64.hash(text, 0, text.length, 0) & 0xFFFFFFFFL;
  }

  private static Features category(String name, Rule rule, JsonNode value) {
    if (value instanceof POJONode node && node.getPojo() instanceof Spec.FirstPlace first) return new Features(1, first.key());
    if (rule.bounds.length == 0) return new Features(1, key(name, Json.spelling(value)));
    float x = (float) parse(name, value);
    int reached = 0;
    for (float bound : rule.bounds) if (bound <= x) reached++;
    return Float.isNaN(x) ? NONE : new Features(1, key(name, Integer.toString(reached)));
  }

  private static Features number(String name, Rule rule, JsonNode value) {
    double x = parse(name, value);
    if (rule.hasResolutions) return Double.isNaN(x) ? NONE : resolutions(name, (float) x);
    if (rule.log) x = Math.copySign(Math.log1p(Math.abs(x)), x);
    return x == 0 || Double.isNaN(x) ? NONE : new Features(x, key(name, ""));
  }

  private static Features resolutions(String name, float x) {
    int bits = x == 0 ? 0 : Float.floatToIntBits(x);
    return new Features(1, Arrays.stream(SHIFTS).mapToLong(shift -> key(name, bits >>> shift, shift)).toArray());
  }

  private static Features list(String name, Rule rule, List<String> items) {
    long[] keys = items.stream().distinct().limit(rule.maxItems).mapToLong(item -> key(name, item)).toArray();
    return new Features(1 / Math.sqrt(keys.length), keys);
  }

  private static Features cross(String name, Rule rule, JsonNode values, Spec spec) {
    ByteBuffer keys = ByteBuffer.allocate(8 * values.size()).order(ByteOrder.LITTLE_ENDIAN);
    for (int at = 0; at < values.size(); at++) {
      String part = rule.parts.get(at);
      Rule own = spec.rule(part);
      long[] key = (own.hasResolutions ? number(part, own, values.get(at)) : category(part, own, values.get(at))).keys;
      if (key.length == 0) return NONE;
      keys.putLong(key[own.hasResolutions ? CROSSED_RESOLUTION : 0]);
    }
    return new Features(1, key(name, keys.array()));
  }

  /** NaN if the text says that there is no number. */
  static double parse(String name, JsonNode value) {
    if (!value.isNumber()) {
      String text = Json.text(value);
      if (text.isEmpty() || text.equals("NaN")) return Double.NaN;
      if (!DECIMAL.matcher(text).matches()) throw misfit(name);
    }
    double x = value.isNumber() ? value.doubleValue() : Double.parseDouble(Json.text(value));
    if (Math.abs(x) > MAX_NUMBER) throw new BadEventException("the number in " + name + " is beyond 1e+15");
    return x;
  }

  private static List<String> items(String name, JsonNode array) {
    List<String> items = new ArrayList<>();
    for (JsonNode item : array) {
      if (item.isContainerNode()) throw misfit(name);
      if (!Json.isAbsent(item)) items.add(Json.spelling(item));
    }
    return items;
  }

  private static List<String> split(String text, String separator) {
    List<String> items = new ArrayList<>();
    for (StringTokenizer pieces = new StringTokenizer(text, separator); pieces.hasMoreTokens(); ) {
      String piece = pieces.nextToken();
      int start = 0, end = piece.length(); // trim() would take tabs too, which the trainer keeps
      while (start < end && piece.charAt(start) == ' ') start++;
      while (start < end && piece.charAt(end - 1) == ' ') end--;
      if (start < end) items.add(piece.substring(start, end));
    }
    return items;
  }

  static BadEventException misfit(String name) {
    return new BadEventException("the value of " + name + " does not fit its kind");
  }

  /** The key of a category of three bytes. The tag tells a field's several features apart. */
  static long key(String name, int category, int tag) {
    return key(name, ByteBuffer.allocate(4).order(ByteOrder.LITTLE_ENDIAN).putInt(category | tag << 24).array());
  }

  private static long key(String name, String spelling) {
    return key(name, spelling.getBytes(UTF_8));
  }

  private static long key(String name, byte[] spelling) {
    byte[] seed = name.getBytes(UTF_8);
    return XXH64.hash(spelling, 0, spelling.length, XXH64.hash(seed, 0, seed.length, 0));
  }
}
