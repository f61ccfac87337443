from tests.loader.conftest import files, images, shards, tokens

__all__ = ["files", "images", "shards", "tokens"]
