"""The algorithms for images by name, with the metric of each. Each is imported when it is asked for."""

ALGORITHMS = {
    "cnn": ("optomotor.perception.cnn:CNN", "accuracy"),
    "mlp": ("optomotor.perception.mlp:MLP", "accuracy"),
    "sdae": ("optomotor.perception.sdae:SDAE", "accuracy"),
    "autoencoder": ("optomotor.perception.autoencoder:Autoencoder", "mse"),
    "pca": ("optomotor.perception.pca:PCA", "mse"),
    "faster-rcnn": ("optomotor.perception.detector.faster_rcnn:FasterRCNN", "map50"),
}
