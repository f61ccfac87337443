"""Datasets: opening them, saving manifests, selections and mixes."""
