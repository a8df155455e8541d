"""Labels impressions with their clicks and samples the negatives. Start reading at `joiner`."""
