import os

# Test processes share the cores, so idle OpenMP threads must sleep instead of busy-waiting.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
