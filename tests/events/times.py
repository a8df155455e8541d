NOW = 1_798_761_600_000
"""The wall time that decoders are told: the start of 2027."""
