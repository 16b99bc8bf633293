"""What a controller acts in: compiled worlds and hosted environments behind one interface."""
