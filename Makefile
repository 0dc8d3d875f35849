# Each target makes the virtual environment that it needs.
PYTHON ?= python3
SOURCE = ipc sdk runtime plugins tools
PEERS = triton mosec iceoryx2
# The peers run models with the same versions of the runtimes as inferd.
RUNTIMES = $$(.venv/bin/pip freeze | grep -E "^(ai.edge.litert|onnxruntime)==")
triton = nvidia-pytriton==0.7.0 $(RUNTIMES)
mosec = mosec==0.9.8 $(RUNTIMES)
iceoryx2 = iceoryx2==0.10.0 numpy
export ORT_DISABLE_TELEMETRY = 1
# docs/install.md explains these.
ARCH = $(shell dpkg --print-architecture)
EXTRAS = tflite,onnx,vision
LIBAIE = yes
REQUIREMENTS =
UV = $(CURDIR)/.venv-uv/bin/uv

.PHONY: demo test test-tutorial test-board lint docs bench bench-peers deb pins clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits/demo.py

test: .venv/installed
	.venv/bin/python -m compileall -q $(SOURCE)
	.venv/bin/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-tutorial: .venv/installed
	.venv/bin/pytest tests/tutorial.py $(ARGS)

test-board: .venv/installed
	.venv/bin/python -m tests.board.installing
	.venv/bin/pytest -v -rA -n 2 --dist loadfile --timeout 0 tests/board/*_checks.py $(ARGS)

lint: .venv/installed build/typed/inferd/__init__.py
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	cd build/typed && ../../.venv/bin/mypy --strict --config-file ../../pyproject.toml -p inferd
	cd build/typed && ../../.venv/bin/lint-imports --no-cache --config ../../pyproject.toml

docs: .venv/installed build/typed/inferd/__init__.py
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build

bench: .venv/installed
	.venv/bin/python -m compileall -q $(SOURCE)
	.venv/bin/inferd bench $(ARGS)
	.venv/bin/python -m benchmarks $(ARGS)

bench-peers: .venv/installed $(PEERS:%=.venv-peers/%/installed)
	.venv/bin/python -m compileall -q $(SOURCE)
	.venv/bin/python benchmarks/peers/compare.py .venv-peers build/peers $(ARGS)

deb: .venv-uv/installed
	ARCH=$(ARCH) EXTRAS=$(EXTRAS) LIBAIE=$(LIBAIE) REQUIREMENTS="$(REQUIREMENTS)" UV="$(UV)" \
	    packaging/build

# setuptools is there because it builds inferd's own wheel.
pins: .venv-uv/installed
	echo setuptools | "$(UV)" pip compile --quiet --upgrade --universal --python-version 3.11 \
	    --extra all --no-annotate --custom-compile-command "make pins" \
	    --output-file packaging/pins.txt setup.cfg -

clean:
	rm -rf .venv .venv-* build dist *.egg-info

# mypy, import-linter and mkdocstrings do not read package_dir, so they get the installed layout as
# links.
build/typed/inferd/__init__.py:
	mkdir -p $(@D)
	for name in $(SOURCE); do ln -sfn ../../../$$name $(@D)/$$name; done
	touch $@

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[test,lint,docs]'
	touch $@

.venv-demo/installed: setup.cfg
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable '.[demo]'
	touch $@

.venv-uv/installed:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv==0.14.0
	touch $@

.venv-peers/%/installed: .venv/installed
	$(PYTHON) -m venv .venv-peers/$*
	.venv-peers/$*/bin/pip install --quiet $($*)
	touch $@
