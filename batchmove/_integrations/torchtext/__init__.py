"""Legacy torchtext."""
