"""Estimates what a chooser would have earned, from the decisions that another policy logged."""
