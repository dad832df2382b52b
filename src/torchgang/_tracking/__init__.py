"""Sending metrics, parameters and outcomes to MLflow and TensorBoard."""
