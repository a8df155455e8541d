package streamftrl;

import java.util.Arrays;

/**
 * A row of 32-bit words for each key, in flat arrays: the bits of floats, or the whole numbers of a
 * past. Keys ascend as unsigned numbers. Never changed.
 */
final class Rows {
  final int width;
  private final long[] keys;
  private final int[] values;
  /** Where the keys with the same leading bits start. Hashes are even, so only a few share a run. */
  private final int[] starts;
  private final int shift;

  Rows(long[] keys, int[] values, int width) {
    this.keys = keys;
    this.values = values;
    this.width = width;
    shift = Long.numberOfLeadingZeros(keys.length / 8 + 1);
    starts = new int[(1 << (64 - shift)) + 1];
    for (long key : keys) starts[(int) (key >>> shift) + 1]++;
    for (int run = 1; run < starts.length; run++) starts[run] += starts[run - 1];
  }

  static Rows empty(int width) {
    return new Rows(new long[0], new int[0], width);
  }

  int size() {
    return keys.length;
  }

  /** Copies the key's row, if there is one. */
  boolean read(long key, int[] row) {
    int run = (int) (key >>> shift);
    int at = Arrays.binarySearch(keys, starts[run], starts[run + 1], key); // a run has one sign
    if (at >= 0) System.arraycopy(values, at * width, row, 0, width);
    return at >= 0;
  }

  /** These rows, replaced by the newer ones. A row of zeros is kept only to hide a row beneath. */
  Rows with(Rows newer, boolean keepZeros) {
    long[] allKeys = new long[size() + newer.size()];
    int[] allValues = new int[allKeys.length * width];
    int count = 0;
    for (int old = 0, next = 0; old < size() || next < newer.size(); ) {
      int order = old == size() ? 1 : next == newer.size() ? -1 : Long.compareUnsigned(keys[old], newer.keys[next]);
      Rows source = order < 0 ? this : newer;
      int at = order < 0 ? old : next;
      if (order <= 0) old++;
      if (order >= 0) next++;
      if (keepZeros || !source.isZero(at)) {
        System.arraycopy(source.values, at * width, allValues, count * width, width);
        allKeys[count++] = source.keys[at];
      }
    }
    return new Rows(Arrays.copyOf(allKeys, count), Arrays.copyOf(allValues, count * width), width);
  }

  /** Leaves out the sign bit, since -0 is zero too. A past always has other bits. */
  private boolean isZero(int at) {
    for (int k = 0; k < width; k++) if (values[at * width + k] << 1 != 0) return false;
    return true;
  }
}
