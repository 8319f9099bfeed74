PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: install java docs demo test test-fast test-pretrained test-install test-upgrade test-spark test-torch test-gpu test-simulated-gpu test-kubernetes test-hosts soak lint protos check-protos

install: java .venv/.installed

java:
	@bash scripts/require_java.sh

# torch goes first and alone, so that pip keeps a build that is already at hand.
.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "A server needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt torch
	$(BIN)/python $(PIP_INSTALL) -c constraints.txt -e '.[server,dev]'
	touch $@

# The oldest client that is supported. Its protoc writes code that every later protobuf accepts.
.venv-oldest/.installed: pyproject.toml
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(PIP_INSTALL) -e '.[client]' pyspark-client==4.0.0 protobuf==5.28.3 grpcio-tools==1.68.1
	touch $@

docs: .venv/.installed
	$(BIN)/python scripts/site_pages.py
	PATH="$(CURDIR)/$(BIN):$$PATH" zensical build --clean
	@echo "To read it, with search: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site"

demo: install
	$(BIN)/python examples/demo.py

build/spark.jsa: .venv/.installed tests/class_archive.py
	$(BIN)/python -m tests.class_archive

test: install .venv-oldest/.installed build/spark.jsa test-simulated-gpu
	bash scripts/require_nginx.sh
	bash scripts/require_chromium.sh
	bash scripts/install_seaweedfs.sh
	bash scripts/install_azurite.sh
	bash scripts/install_llama_cpp.sh
	bash scripts/install_promtool.sh
	$(BIN)/python -m pytest -q -m 'not pretrained and not gpu' -n 2 --dist loadgroup

test-fast: .venv/.installed
	$(BIN)/python -m pytest -q --without-spark -m 'not pretrained and not slow' -n 2 --dist loadfile

test-pretrained: install
	$(BIN)/python -m pytest -q -m pretrained

# make test-install DATA=folder OTHER_PYTHON=python3.13
test-install: install
	bash scripts/check_installs.sh "$(DATA)" "$(OTHER_PYTHON)"

test-upgrade: install
	$(BIN)/python -m pytest -q tests/upgrade/from_release.py tests/upgrade/released_docs.py

test-spark: install
	bash scripts/check_spark_versions.sh

test-torch: install
	bash scripts/check_torch.sh

# What a machine with torch, transformers, peft and pytest may still lack. Carry it to one without a network.
build/gpu-kit:
	$(PYTHON) $(PIP_INSTALL) -c constraints.txt --no-deps --target $@ attrs av bitsandbytes cachetools execnet \
		jiwer jsonschema jsonschema-specifications llguidance msgspec psutil pycocotools pytest-timeout pytest-xdist \
		rapidfuzz referencing rpds-py xxhash

test-gpu: export PYTHONPATH := $(PYTHONPATH):$(CURDIR)/protos:$(CURDIR)/server_plugin:$(CURDIR)/build/gpu-kit
test-gpu:
	$(GPU_PYTHON) -m tests.devices.report

test-simulated-gpu: .venv/.installed
	$(BIN)/python -m tests.devices.simulator $(BIN)/python -m pytest -q -m 'gpu or simulated' -n 2 --confcutdir tests/devices tests/devices

.venv-kubernetes:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge \
		etcd kubernetes-client kubernetes-helm kubernetes-server

test-kubernetes: install .venv-kubernetes
	bash scripts/require_nginx.sh
	unshare --net sh -c 'ip link set lo up && $(BIN)/python -m pytest -q tests/deploy/chart.py'

test-hosts: install
	$(BIN)/python -m tests.faults.several_hosts

soak: install
	$(BIN)/python -m tests.faults.soak
	$(BIN)/python -m tests.faults.soak --gateway --jobs 12
	$(BIN)/python -m tests.faults.nights
	$(BIN)/python -m tests.faults.nights --gateway --nights 2

lint: .venv/.installed check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-oldest/.installed
	bash protos/generate.sh

check-protos: .venv-oldest/.installed
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && bash protos/generate.sh "$$fresh" && \
	diff -r -x '*.proto' -x '__*' "$$fresh/sparkloom_protos/v1" protos/sparkloom_protos/v1 || \
	{ echo "The generated code is out of date. Run: make protos"; exit 1; }
