"""The sections of a report, each a text with its tables and figures."""
