"""Avro and Protobuf, turned into JSON. So every format gives the same feature keys."""
