PYTHON ?= python3
NEWEST ?= python3.15
BIN := .venv/bin
# More processes than cores, since many tests wait for a socket or a child process.
PARALLEL ?= -n 4 --dist worksteal
# Without cached bytecode, every test process would compile the package and rewrite the tests' assertions again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test coverage lint docs interop oldest-redis bench soak fuzz newest lowest constraints

demo: .venv/.core
	@$(BIN)/gatepost demo

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

coverage: .venv/.dev
	$(BIN)/pytest $(PARALLEL) --cov

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Copies the pages with the files that they link to, so that links which leave docs/ also resolve in the site.
# --strict ignores links to files other than pages, and docstring warnings, so the first two greps check those.
# The last grep must find no private, marker or "Internal" member in the API reference (exit status 1).
# PATH supplies ruff, which formats the signatures.
docs: .venv/.docs
	rm -rf build/docs site
	mkdir -p build/docs
	tar -c --exclude=__pycache__ README.md CHANGELOG.md docs deploy examples gatepost/demo/notes.py | tar -x -C build/docs
	grep -roE --include='*.md' '\]\([^):#]+\)' build/docs | sed -E 's|[^/]*:\]\((.*)\)|\1|' | xargs ls -d >/dev/null
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict >build/docs.log 2>&1 || { cat build/docs.log; exit 1; }
	! grep -E '^(griffe|mkdocstrings|mkdocs_autorefs)' build/docs.log
	grep -oE '<h[1-6] id="[^"]*\.(_|gatepost_)[^"]*"|\bInternal[:.].*' site/docs/api.html; test $$? = 1
	@echo 'Open site/index.html'

interop: .venv/.dev .venv/.interop tests/interop/node_modules/.installed
	$(BIN)/pytest -m interop

# limits[redis] and saq[redis] require redis-py 7, so that must install beside Gatepost and pass the same tests.
oldest-redis:
	$(PYTHON) -m venv .venv-redis
	{ grep -v '^redis==' constraints.txt; grep -oE 'redis>=[0-9.]+' pyproject.toml | sed 's/>=/==/'; } >.venv-redis/pins.txt
	.venv-redis/bin/python -m pip install --quiet -c .venv-redis/pins.txt -e '.[dev]' 'limits[redis]'
	.venv-redis/bin/pytest -m interop tests/storage tests/interop/test_redis.py

bench: .venv/.bench benchmarks/node_modules/.installed
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv/.dev .venv/.interop
	for target in headers session_id arguments settings; do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=60 -len_control=0 -max_len=400 $(ARGS) || exit; \
	done

newest:
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	.venv-newest/bin/pytest $(PARALLEL)

lowest:
	$(PYTHON) -m venv .venv-lowest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-lowest/floors.txt
	.venv-lowest/bin/python -m pip install --quiet -c .venv-lowest/floors.txt -e '.[dev]'
	.venv-lowest/bin/pytest $(PARALLEL)

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .venv-pins
	.venv-pins/bin/python -m pip install --quiet -e '.[dev,docs,interop,bench,redis,telemetry]'
	.venv-pins/bin/python -m pip freeze --exclude-editable > constraints.txt
	rm -r .venv-pins

%/node_modules/.installed: %/package.json
	cd $* && npm install --silent --no-audit --no-fund
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Gatepost needs Python 3.14 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/.dev .venv/.docs .venv/.interop .venv/.bench: .venv/.%: .venv/.core
	$(INSTALL) -e '.[$*]'
	@touch $@
