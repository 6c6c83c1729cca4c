"""Tables in files: `read` and `live` read data, and `export` writes results.

A table goes from `sources` (bytes to cells, by way of `layout` or `parquet`) through `formats` to `read` (arrays).
"""
