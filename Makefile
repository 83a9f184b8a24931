# Extra flags for go test, as in: make test TESTFLAGS='-run Tunnel -v'
TESTFLAGS ?=
# Flags for the benchmarks, as in: make bench BENCHFLAGS='-rows loopback'; -h lists them.
BENCHFLAGS ?=
# How long the tests of one package may take.
TIMEOUT ?= 15m
# The schedules of make soak: 3,000 faults in all. SOAKFLAGS=-trace logs each.
RIGS ?= standalone,stacked
SEEDS ?= 2,3,4,5,6,7
FAULTS ?= 250
SOAKFLAGS ?=
# The etcd releases of make test-etcd. A plus makes a mixed cluster.
ETCD ?= 3.4.16 3.5.21 3.5.37 3.6.5 3.6.14 3.7.5 3.5.21+3.6.5 3.5.37+3.6.14
# The schedules of make explore: the first one's seed, and how many calls they make in all.
SEED ?= 1
CALLS ?= 1000
EXPLOREFLAGS ?=
# The API servers of make bench-cache.
KUBERNETES ?= 1.30.3 1.31.4 1.34.3
# The latest release.
BASE ?= 4f67231
# Which parsers make fuzz tries, as a regular expression, and for how long each.
FUZZ ?= .
FUZZTIME ?= 10m

# The tests mostly wait for servers, so more run at once than there are CPUs. make lint runs vet.
TEST = -race -vet off -parallel 4 -timeout $(TIMEOUT) $(TESTFLAGS)

WITH_APISERVER = apiserver=$$(hack/kube-apiserver.sh) && KUBEBUILDER_ASSETS=$$(dirname "$$apiserver")

.PHONY: help demo test test-etcd test-remedies test-alerts test-latest test-real test-install test-cluster-api lint apidiff e2e e2e-cluster-api soak test-soak explore test-explore fuzz bench bench-cache bench-fleet

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# No race detector here: it would distort the times that the demo prints.
demo: ## Take a real cluster through outages, on loopback
	@$(WITH_APISERVER) go run ./examples/demo

# Fewer collections, in the tests and their servers, save about a tenth of the time.
test test-etcd test-latest test-real soak test-soak explore test-explore: export GOGC = 400

# The soak comes last, because it needs the CPUs to itself.
test: ## Run the tests of every module, with the race detector
	@$(WITH_APISERVER) hack/each-module.sh go test $(TEST) ./...
	@$(WITH_APISERVER) go test $(TEST) -tags soak ./internal/soak

test-etcd: ## Test on etcd's own programs, under grey faults, for each of ETCD
	@$(WITH_APISERVER) hack/each-etcd.sh '$(ETCD)' go test $(TEST) -tags etcdproc -count 1 ./internal/compat
	@hack/each-etcd.sh '$(ETCD)' go test -run 'GreyFault|RealEtcd' $(TEST) -tags etcdproc -count 1 ./cmd/etcdpool

test-remedies: ## Run the commands that the doctor prints, with etcdctl, etcdutl and kubectl
	@$(WITH_APISERVER) hack/test-remedies.sh $(TEST)

test-alerts: ## Test the example alert rules with promtool
	@promtool=$$(hack/promtool.sh) && "$$promtool" test rules docs/alerts_test.yaml

test-latest: ## Test on controller-runtime v0.25, k8s.io v0.37 and etcd v3.7
	@$(WITH_APISERVER) hack/test-latest.sh $(TEST)

test-real: ## Test through nginx, traefik, squid and konnectivity, and on API servers 1.31 to 1.34
	@hack/test-real.sh $(TEST)

test-install: ## Follow the README in empty folders, from a module zip and from git
	@hack/test-install.sh

test-cluster-api: ## Run Cluster API's own suites on capi, and test the patch; PARTS=suites, patch or measure
	@TIMEOUT='$(TIMEOUT)' hack/test-cluster-api.sh $(PARTS)

apidiff: ## List incompatible API changes since the commit BASE, by default the release
	@hack/apidiff.sh $(BASE)

# -race lets both tools reuse the packages that the tests compiled.
lint: ## Run go vet and golangci-lint in every module
	@hack/each-module.sh go vet -race -tags etcdproc,soak,e2e,kcppatch,real ./...
	@linter=$$(hack/golangci-lint.sh) && GOFLAGS="$$(go env GOFLAGS) -race" \
		hack/each-module.sh "$$linter" run --config "$(CURDIR)/.golangci.yml" ./...

e2e: ## Test on a real kubeadm cluster, as root; CASES=regexp picks cases, KEEP=1 keeps it
	@hack/e2e/run.sh

e2e-cluster-api: ## Have Cluster API's controllers run a real cluster's life, as root; PROGRAMS=stock is the control
	@hack/e2e/cluster-api.sh

soak: ## Run FAULTS faults under load for each of SEEDS on each of RIGS, with the race detector
	@$(WITH_APISERVER) go test -race -tags soak -count 1 -v -timeout 0 ./internal/soak -args -rigs $(RIGS) -seeds $(SEEDS) -faults $(FAULTS) $(SOAKFLAGS)

# This schedule has long calm spells, lost replies and stalled members, which are what the bugs need in order to show.
BUGS_SOAK = go test -race -tags soak -vet off -count 1 -run '^TestSoak$$' ./internal/soak -args -rigs standalone -seeds 5 -faults 60

test-soak: ## Plant each bug in hack/bugs/soak, and check that the soak catches it
	@$(WITH_APISERVER) $(BUGS_SOAK)
	@$(WITH_APISERVER) hack/test-bugs.sh hack/bugs/soak $(BUGS_SOAK)

explore: ## Make CALLS calls of etcdadmin under seeded faults, on each of ETCD in turn, and judge them from outside
	@hack/explore.sh '$(ETCD)' -seed $(SEED) -calls $(CALLS) $(EXPLOREFLAGS)

test-explore: ## Plant each bug in hack/bugs/explore, and check that the explorer finds it
	@hack/test-bugs.sh hack/bugs/explore hack/explore.sh 3.6.14 -seed 1 -calls 1000 -stop

fuzz: ## Fuzz each parser for FUZZTIME
	@hack/fuzz.sh '$(FUZZ)' $(FUZZTIME)

bench: ## Compare the pool with Cluster API and bare gRPC, and overload it
	@$(WITH_APISERVER) go -C bench run . compare $(BENCHFLAGS)

bench-cache: ## Measure an idle informer's requests and a read after a cut, on each of KUBERNETES
	@for version in $(KUBERNETES); do \
		apiserver=$$(hack/kube-apiserver.sh "$$version") && echo "Kubernetes $$version" && \
		KUBEBUILDER_ASSETS=$$(dirname "$$apiserver") go test -run '^$$' -bench . -benchtime 1x ./internal/cachebench || exit; \
	done

bench-fleet: ## Measure the pool with 1,000 and 3,500 distant clusters, and with 2,500 silent ones
	@$(WITH_APISERVER) go -C bench run . fleet $(BENCHFLAGS)
