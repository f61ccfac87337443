"""What MDS and LitData share: shards that an `index.json` lists, each a table of offsets and then items."""
