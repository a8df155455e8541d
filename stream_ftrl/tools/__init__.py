"""Work on past or simulated traffic: `replay`, `fit`, `compare`, `check` and `demo`."""
