"""What Lightning expects of a metric, and its private names. No module here imports Lightning."""
