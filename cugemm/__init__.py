"""An INT8 runtime for CNNs."""
