"""How each library runs a problem."""
