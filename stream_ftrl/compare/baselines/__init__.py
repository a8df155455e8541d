"""The linear optimisers that FTRL is measured against."""
