PYTHON ?= python3
BIN := .venv/bin
WASM ?= edgespec/app/page/drafter/forward.wasm

.PHONY: demo test test-long protos wasm constraints

demo: .venv/installed
	$(BIN)/edgespec demo "Explain how vaccines work, and why some of them need a booster."

test: .venv/installed node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	node_modules/.bin/biome check --error-on-warnings
	node_modules/.bin/tsc
	$(BIN)/pytest -n 2 --dist loadfile

test-long: .venv/installed
	$(BIN)/pytest -m long --timeout 3600

protos: .venv/installed
	$(BIN)/python -m grpc_tools.protoc -Iedgespec/wire/v1=protos/edgespec/v1 --python_out=. --pyi_out=. edgespec/wire/v1/edgespec.proto

# The result is committed, so that users need no compiler for it. This needs Debian's clang-14 and lld-14.
# Loop strength reduction (LSR) is off, because it turns the constant offsets of loads into additions.
wasm:
	clang-14 --target=wasm32 -O3 -msimd128 -mbulk-memory -ffreestanding -nostdlib -Wall -Werror -mllvm -disable-lsr \
		-Wl,--no-entry,--strip-all -o $(WASM) edgespec/draft_models/browser/forward.c edgespec/draft_models/browser/matmul.c

constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/^llama_cpp_python @.*/llama_cpp_python==0.3.38/' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing. The first time, this compiles llama.cpp, which takes 5 to 15 minutes on two cores. pip caches the wheel."
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@# pip may have reused a build of llama.cpp that lacks its library for images.
	$(BIN)/python -c 'import llama_cpp.mtmd_cpp' 2>/dev/null || \
		$(BIN)/pip install -c constraints.txt --force-reinstall --no-cache-dir --no-deps llama-cpp-python
	touch $@

node_modules/installed: package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund
	touch $@
