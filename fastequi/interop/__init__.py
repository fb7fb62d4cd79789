"""Other libraries' arrays: views of them without a copy, and Dask's chunks."""
