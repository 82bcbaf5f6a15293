# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
OLD_PYTHON ?= python3.10
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo s3 test test-gpu test-old lint bench

demo: .venv/demo-ready
	bash examples/demo.sh

# The S3 server that the tests of object stores start, and the copier that a benchmark runs beside.
s3: .s3/bin/weed
.s3/bin/weed:
	micromamba create -y -q -p "$(CURDIR)/.s3" --override-channels -c conda-forge seaweedfs s5cmd

test: .venv/ready
	.venv/bin/pytest -q -rfEs -n 2 --dist loadfile

# Where tensorrt_llm is installed, such as in NVIDIA's image. Its packages are used as they are.
test-gpu:
	$(PYTHON) -m venv --system-site-packages .venv-gpu
	.venv-gpu/bin/pip install -q -e '.[runtime]' pytest hypothesis
	PATH="$(CURDIR)/.venv-gpu/bin:$$PATH" pytest -m gpu tests/engine/test_gpu.py

# The oldest Python that we support, with the versions of TensorRT-LLM 1.2's image.
test-old:
	$(OLD_PYTHON) -m venv .venv-old
	.venv-old/bin/pip install -q -e '.[runtime,plot,test]' numpy==1.26.4 torch==2.9.1 transformers==4.57.3
	.venv-old/bin/pytest -q -n 2 --dist loadfile

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready
	.venv/bin/python -m benchmarks $(ARGS)

.venv/demo-ready: pyproject.toml
	@echo "Installing trtllm-export, torch and transformers into .venv. This happens once; torch is most of it."
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -e '.[demo]'
	touch $@

.venv/ready: pyproject.toml
	@echo "Installing trtllm-export, all its extras and the development tools into .venv. This happens once."
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -e '.[dev]'
	touch $@ .venv/demo-ready
