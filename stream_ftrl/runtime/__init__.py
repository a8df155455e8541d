"""The loops that drive the pipeline with clocks, threads and I/O."""
