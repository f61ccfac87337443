"""Stores: how to sign, list and read, and what their errors mean."""
