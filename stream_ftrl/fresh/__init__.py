"""The fresh layer: corrections from early labels, until the model has the exact ones."""
