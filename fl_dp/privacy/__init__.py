"""Accounting, mechanisms and audits."""
