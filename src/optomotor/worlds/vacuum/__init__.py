"""The vacuum robot: its room, its body and its picture."""
