"""An `arrays.Origin` for each array library. A module is imported when its arrays turn up."""
