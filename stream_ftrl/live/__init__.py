"""The trainer's loop, how it starts, and operators' requests."""
