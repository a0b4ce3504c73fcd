"""The parts of a Run: output directory, checkpoints, exports, metrics, validation and signals."""
