"""Turns Avro and Protobuf records into JSON. Optional."""
