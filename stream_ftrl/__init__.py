"""An online click-model trainer for Kafka."""
