"""Inspect, load and export a model, and fit it to the available memory."""
