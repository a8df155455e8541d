"""From what a caller gives to what the trainer read: JSON, its shape, and its schema's form."""
