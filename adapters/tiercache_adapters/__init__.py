"""Framework adapters for tiercache: one module or package a framework."""
