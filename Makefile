# Extra flags for go test, as in: make test TESTFLAGS='-run Tunnel -v'
TESTFLAGS ?=
# Flags for the benchmarks, as in: make bench BENCHFLAGS='-rows loopback'; -h lists them.
BENCHFLAGS ?=
# How long the tests of one package may take.
TIMEOUT ?= 15m

WITH_APISERVER = apiserver=$$(hack/kube-apiserver.sh) && KUBEBUILDER_ASSETS=$$(dirname "$$apiserver")

.PHONY: bench bench-fleet
.PHONY: help demo test lint

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# No race detector here: it would distort the times that the demo prints.
demo: ## Take a real cluster through outages, on loopback
	@$(WITH_APISERVER) go run ./examples/demo

test: ## Run the tests of every module, with the race detector
	@$(WITH_APISERVER) hack/each-module.sh go test -race -timeout $(TIMEOUT) $(TESTFLAGS) ./...

# -race lets both tools reuse the packages that the tests compiled.
lint: ## Run go vet and golangci-lint in every module
	@hack/each-module.sh go vet -race ./...
	@linter=$$(hack/golangci-lint.sh) && GOFLAGS="$$(go env GOFLAGS) -race" \
		hack/each-module.sh "$$linter" run --config "$(CURDIR)/.golangci.yml" ./...

SEEDS ?= 2,3,4,5,6
FAULTS ?= 250

.PHONY: soak
soak: ## Run FAULTS faults under load for each of SEEDS, with the race detector
	@$(WITH_APISERVER) go test -race -count 1 -v -timeout 0 ./internal/soak -args -seeds $(SEEDS) -faults $(FAULTS)

bench: ## Compare the pool with Cluster API and with bare gRPC
	@$(WITH_APISERVER) go -C capi run ./bench compare $(BENCHFLAGS)

bench-fleet: ## Measure the pool with 100 and 1,000 clusters
	@$(WITH_APISERVER) go -C capi run ./bench fleet $(BENCHFLAGS)
