"""Trace a formula once, and execute the trace in one compiled call on any device."""
