"""What happens during a call into a converted model. `passes` is the way in."""
