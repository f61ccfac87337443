"""The image decoder: its options, where to crop, reading pixels and resizing them."""
