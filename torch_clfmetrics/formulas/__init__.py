"""Pure functions that compute metric values from the data of statistics."""
