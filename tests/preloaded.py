"""Imported by the process that commands are forked from, so that they find the kernels loaded."""

from stream_ftrl.tools.warmup import STAGES, run_stage

for stage in STAGES:
    run_stage(stage)
