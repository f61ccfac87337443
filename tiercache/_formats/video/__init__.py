"""Clips of video files, each read as the byte range of its groups of pictures."""
