"""The fresh layer: corrections to the published weights, from early labels. Optional."""
