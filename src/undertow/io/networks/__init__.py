"""Other tools' networks. `tables` is the form that they all share, and each format has a reader and a writer.

`text` holds BIF and Hugin NET, which `agrum` parses. `xmlbif` and `xdsl` stand on `markup`.
"""
