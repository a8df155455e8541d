package streamftrl;

/**
 * Rows that versions share, and over them the changes since. A delta copies the overlay alone,
 * until that outgrows an eighth of the base and is folded into a new one.
 */
record Table(Rows base, Rows overlay) {
  Table(Rows base) {
    this(base, Rows.empty(base.width));
  }

  Table with(Rows delta) {
    Rows changes = overlay.with(delta, true);
    return changes.size() > base.size() / 8 ? new Table(base.with(changes, false)) : new Table(base, changes);
  }

  boolean read(long key, int[] row) {
    return overlay.read(key, row) || base.read(key, row);
  }
}
