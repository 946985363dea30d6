"""One page of evidence about one artifact."""
