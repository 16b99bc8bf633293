"""A file of each kind of model, plain and portable, in onnxruntime 1.17, OpenCV's DNN and OpenVINO."""

import tempfile

from harness import ours, peer, verb

MOBILENET = "--set=pretrained=mobilenetv4_conv_small.e2400_r224_in1k"
NO_VIDEO = "--set=video=false", "--set=episodes=2"
RUNS = {
    "policy": ("CartPole-v1", "--target=475"),
    "policy on pixels": ("breakout", "--algo=pqn", "--steps=1000", *NO_VIDEO),
    "Q table": ("FrozenLake-v1", "--algo=q-table", "--steps=5000", *NO_VIDEO),
    "driver": ("road", "--algo=imitation", "--steps=2000", *NO_VIDEO),
    "classifier": ("shapes", "--steps=50"),
    "MobileNetV4": ("shapes", MOBILENET),
    "DINOv2": ("shapes", "--set=pretrained=true", "--set=size=42"),
    "autoencoder": ("shapes", "--algo=autoencoder", "--steps=50"),
    "detector": ("shapes-boxes", "--steps=100"),
    "detector with context": ("shapes-boxes", "--steps=100", "--set=context=true"),
}

for label, words in RUNS.items():
    with tempfile.TemporaryDirectory() as folder:
        run = ours(*words, out=f"{folder}/run")["run"]
        greedy = ["--deterministic"] if label.startswith("policy") else []
        for options in ([], ["--portable"]):
            exported = verb("export", run, *greedy, *options)
            tried = peer("runtimes", "runtimes.py", file=exported["onnx"])
            print(
                f"{' '.join([label, *options]):<34}{tried['milliseconds']:7.3f} ms | differences: OpenVINO"
                f" {tried['openvino']}, OpenCV {tried['opencv']} | {exported.get('unsupported', '')}",
                flush=True,
            )
