"""Learning to see: features without labels, classifiers and the detector."""
