PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long protos constraints

demo: .venv/installed
	$(BIN)/edgespec demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -n 2 --dist loadfile

test-long: .venv/installed
	$(BIN)/pytest -m long --timeout 3600

protos: .venv/installed
	$(BIN)/python -m grpc_tools.protoc -Iedgespec/wire/v1=protos/edgespec/v1 --python_out=. --pyi_out=. edgespec/wire/v1/edgespec.proto

constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/^llama_cpp_python @.*/llama_cpp_python==0.3.38/' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing. The first time, this compiles llama.cpp, which takes 5 to 15 minutes on two cores. pip caches the wheel."
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@
