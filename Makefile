PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint peers

demo: .venv/.installed
	$(BIN)/optomotor train vacuum --minutes 0.9

test: .venv/.developing
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The libraries that the scripts under benchmarks/ compare with. They want different versions, so they live apart.
peers: .venv/.developing
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q -c constraints.txt -e ".[atari,box2d]" -r benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-rejax
	.venv-rejax/bin/pip install -q rejax==0.1.3 gymnax==0.0.9 evosax==0.3.2
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/pip install -q torch==2.14.1 torchvision==0.29.1 timm scikit-learn faster-coco-eval onnx onnxscript
	$(PYTHON) -m venv .venv-runtimes
	.venv-runtimes/bin/pip install -q onnxruntime==1.17.3 opencv-python-headless==4.11.0.86 "numpy<2"
	.venv-runtimes/bin/pip install -q --no-deps openvino  # Its one other dependency is its telemetry.

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e ".[dev,atari,box2d,gymnax,onnx,ray,sweep,tensorboard]"
	touch $@
