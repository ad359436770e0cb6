"""Rows, as each container holds them."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def as_bytes(suffix, rows):
    out = io.BytesIO()
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), out)
    elif suffix in (".arrow", ".feather"):
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_stream if suffix == ".arrow" else pa.ipc.new_file)(
            out, table.schema
        ) as writer:
            writer.write_table(table)
    elif suffix in (".csv", ".tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(
            text, rows[0], delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_ALL
        )
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    else:
        return (
            json.dumps(rows, indent=2) if suffix == ".json" else "\n".join(map(json.dumps, rows))
        ).encode()
    return out.getvalue()
