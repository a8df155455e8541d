"""What goes out and when: the publisher, its gate, and slices that jump."""
