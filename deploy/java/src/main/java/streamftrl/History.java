package streamftrl;

/** The pasts that a version carries, and the second from which their idle times and ages are taken. See docs/formats.md. */
record History(Table pasts, long now) {
  static final int WIDTH = 3;
  private static final int FIRST_SEEN = 0, LAST_SEEN = 1, COUNTED = 2;
  private static final int MOST_IDLE_HOURS = 2;

  /** The keys of the six parts of a value's past, or none if it has no past. */
  long[] keys(String field, long value) {
    int[] past = new int[WIDTH];
    if (!pasts.read(value, past) || past[COUNTED] == 0) return new long[0];
    int counted = past[COUNTED];
    long idle = minutesSince(past[LAST_SEEN]);
    int idleHours = (int) Math.min(idle / 60, MOST_IDLE_HOURS);
    int[] categories = {
      256 * idleHours + (counted & 0xFF), // the count by the hour
      counted >>> 8 & 0xFF, // and by the week
      256 * idleHours + (counted >>> 16 & 0xFF), // the lift by the hour
      counted >>> 24, // and by the week
      bitLength(idle),
      bitLength(minutesSince(past[FIRST_SEEN]))
    };
    String name = "history of " + field;
    long[] keys = new long[categories.length];
    for (int part = 0; part < keys.length; part++) keys[part] = Features.key(name, categories[part], part);
    return keys;
  }

  private long minutesSince(int second) {
    return (now - Integer.toUnsignedLong(second)) / 60;
  }

  private static int bitLength(long number) {
    return Long.SIZE - Long.numberOfLeadingZeros(number);
  }
}
