"""The array libraries."""
