"""Reading files as SQL relations, and writing query results to files.

Start with `reader.scan_file`. A CSV file goes through `csv_sniffer` (delimiter and header), `csv_reader`
(validation) and `text_columns` (types). `writer` writes files.
"""
