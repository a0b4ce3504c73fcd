# Each target but gpu first makes .venv and installs what it needs.
PYTHON ?= python3
VENV = .venv/bin/python

.PHONY: demo compare test lint gpu

demo: .venv/installed
	$(VENV) corewarding_ii.py

compare: .venv/installed-dev
	$(VENV) compare.py

test: .venv/installed-dev
	$(VENV) -m pytest -n 2

lint: .venv/installed-dev
	$(VENV) -m ruff check .
	$(VENV) -m ruff format --check .
	$(VENV) -m mypy

# This installs nothing, since a GPU host has its own torch. It uses .venv if there is one.
gpu:
	$(if $(wildcard $(VENV)),$(VENV),$(PYTHON)) -m benchmarks.gpu

$(VENV):
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt | $(VENV)
	$(VENV) -m pip install -r requirements.txt
	touch $@

.venv/installed-%: pyproject.toml requirements.txt | $(VENV)
	$(VENV) -m pip install -e ".[$*]"
	touch $@
