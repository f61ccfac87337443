"""A program that replays the Delta log in a local folder, and writes the table's live files to `live.arrow` there.

deltalake starts a runtime that makes it fail in every process forked afterwards, so it never runs in the job's own.
"""

import importlib
import json
import sys


def main(folder: str) -> None:
    deltalake, pa = map(importlib.import_module, ("deltalake", "pyarrow"))
    try:
        table = deltalake.DeltaTable(folder, skip_stats=True)
        files = pa.table(table.get_add_actions(flatten=False))
        facts = {
            "schema": pa.schema(table.schema().to_arrow()).serialize().to_pybytes(),
            "partition_columns": json.dumps(table.metadata().partition_columns),
            "reader_features": json.dumps(table.protocol().reader_features or []),
            "column_mapping": table.metadata().configuration.get("delta.columnMapping.mode", "none"),
        }
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    wanted = [name for name in ("path", "partition", "deletion_vector") if name in files.column_names]
    files = files.select(wanted).replace_schema_metadata(facts)
    with pa.ipc.new_stream(f"{folder}/live.arrow", files.schema) as output:
        output.write_table(files)


if __name__ == "__main__":
    main(sys.argv[1])
