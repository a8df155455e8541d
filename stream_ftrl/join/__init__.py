"""Labels impressions with their clicks and samples the negatives."""
