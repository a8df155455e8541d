package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.BinaryNode;
import com.fasterxml.jackson.databind.node.TextNode;
import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.time.LocalDate;
import java.time.LocalTime;
import java.time.format.DateTimeFormatter;
import java.util.Locale;

/** Writes Avro's dates, times and durations in ISO 8601, as the trainer does. One out of range stays as stored. */
final class Times {
  private static final long DAY = 86_400; // seconds
  private static final long FIRST_DAY = LocalDate.of(1, 1, 1).toEpochDay();
  private static final long LAST_DAY = LocalDate.of(9999, 12, 31).toEpochDay();
  private static final long MOST_DAYS = 999_999_999; // of a duration
  private static final long NANOS = 1_000_000_000;
  private static final DateTimeFormatter SECONDS = DateTimeFormatter.ofPattern("HH:mm:ss", Locale.ROOT);
  private static final DateTimeFormatter MICROS = DateTimeFormatter.ofPattern("HH:mm:ss.SSSSSS", Locale.ROOT);

  /** A count of days, or of the units that the type's scale names. */
  static JsonNode ofCount(JsonNode value, Type type) {
    if (!value.isIntegralNumber() || !value.canConvertToLong()) return value;
    long count = value.longValue();
    if (type.is("date")) return isInRange(count) ? TextNode.valueOf(date(count)) : value;

    long perSecond = (long) Math.pow(10, type.scale());
    long day = Math.floorDiv(count, DAY * perSecond);
    long nanoOfDay = Math.floorMod(count, DAY * perSecond) * (NANOS / perSecond);
    if (type.is("time")) return day == 0 ? TextNode.valueOf(time(nanoOfDay)) : value;
    if (!isInRange(day)) return value;
    String zone = type.is("timestamp") ? "Z" : "";
    return TextNode.valueOf(date(day) + "T" + time(nanoOfDay) + zone);
  }

  /** The bytes are months, days and milliseconds. A month counts as 30 days. */
  static JsonNode ofDuration(byte[] bytes) {
    ByteBuffer counts = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
    long months = Integer.toUnsignedLong(counts.getInt());
    long days = Integer.toUnsignedLong(counts.getInt());
    long millis = Integer.toUnsignedLong(counts.getInt());
    days += 30 * months + millis / (1000 * DAY);
    millis %= 1000 * DAY;
    if (days > MOST_DAYS) return BinaryNode.valueOf(bytes);

    String period = "P";
    if (days > 0 || millis == 0) period += days + "D";
    if (millis > 0) period += "T" + BigDecimal.valueOf(millis, 3).stripTrailingZeros().toPlainString() + "S";
    return TextNode.valueOf(period);
  }

  private static boolean isInRange(long day) {
    return FIRST_DAY <= day && day <= LAST_DAY;
  }

  private static String date(long day) {
    return LocalDate.ofEpochDay(day).toString();
  }

  private static String time(long nanoOfDay) {
    return LocalTime.ofNanoOfDay(nanoOfDay).format(nanoOfDay % NANOS == 0 ? SECONDS : MICROS);
  }
}
