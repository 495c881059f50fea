"""The report of an export, as data, text and HTML."""
