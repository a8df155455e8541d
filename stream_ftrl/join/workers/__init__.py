"""The join, scaled out: workers write examples to a topic, and `train` merges them. Optional."""
