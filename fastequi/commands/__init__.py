"""What `python -m fastequi` can do."""
