# Each target makes its own virtual environment from the pinned versions in requirements/.
PYTHON ?= python3
INSTALL = -m pip install --quiet --disable-pip-version-check
PINS = requirements/constraints.txt

.PHONY: demo test lint bench pins

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py
	.venv-demo/bin/wdsgen info data/demo

test: .venv/ready
	PATH="$(CURDIR)/.venv/bin:$$PATH" OMP_NUM_THREADS=1 pytest -n auto --maxprocesses 8 --dist loadfile -m "not slow" $(ARGS)

lint: .venv/ready
	.venv/bin/tox -e lint,types

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/run.py $(ARGS)

.venv-demo/ready: setup.cfg $(PINS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) -c $(PINS) -e ".[torch]"
	touch $@

.venv/ready: setup.cfg $(PINS) requirements/test.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) -c $(PINS) -r requirements/test.txt tox -e ".[teacher,parquet,s3,dask]"
	touch $@

# Three of the peers would pull in torchvision, and with it a CUDA build of torch.
.venv-bench/ready: setup.cfg $(PINS) benchmarks/requirements.txt benchmarks/requirements-no-deps.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) -r benchmarks/requirements.txt -e ".[teacher]"
	$(@D)/bin/python $(INSTALL) --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@

pins:
	uv pip compile --quiet --universal --python-version 3.10 --no-annotate --no-header -o $(PINS) setup.cfg \
		--extra teacher --extra parquet --extra s3 --extra dask \
		requirements/test.txt requirements/lint.txt requirements/tools.txt
