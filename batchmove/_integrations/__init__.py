"""What we know of other libraries."""
