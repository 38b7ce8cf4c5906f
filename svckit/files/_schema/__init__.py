"""The schema step that tables from files and from Python share.

`inference.infer_schema` assigns a role to each column, and `Schema.extract_data` builds the
arrays. The other modules hold the heuristics that it applies.
"""
