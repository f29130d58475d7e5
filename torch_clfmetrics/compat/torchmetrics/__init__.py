"""What torchmetrics expects of a metric and of a collection, and its private names."""
