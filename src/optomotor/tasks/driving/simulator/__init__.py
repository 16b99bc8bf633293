"""The driving simulator: the car, the reference path, and the views that are synthesised for it.

Its unit of length is the setting `lane`. That is 1 m for a full-size car, and so the code speaks of metres. The drive
of a model car is scaled up before it comes here.
"""
