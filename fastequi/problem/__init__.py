"""What is to be computed: options, types, arrays and geometry, checked and in one form."""
