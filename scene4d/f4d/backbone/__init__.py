"""The image encoder and the aggregator that every head shares."""
