version: "2"

run:
  tests: true
  build-tags: [etcdproc, soak, e2e, kcppatch, real]
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - gocheckcompilerdirectives
    - gocritic
    - gosec
    - misspell
    - nilerr
    - noctx
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    # Imports point down the table in contributing/architecture.md. Each rule names all
    # that a package may take from this module; tests are free.
    depguard:
      rules:
        pooltest:
          list-mode: lax
          files: ["${config-path}/pooltest/*.go", "!$test"]
          deny: &module [{pkg: github.com/goetcdpool/go-etcdpool, desc: imports must point down}]
          allow:
            - github.com/goetcdpool/go-etcdpool/etcdadmin
            - github.com/goetcdpool/go-etcdpool/etcdpool
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/internal/testutil
        kcpadapter:
          list-mode: lax
          files: ["${config-path}/kcpadapter/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/apicache
            - github.com/goetcdpool/go-etcdpool/etcdadmin
            - github.com/goetcdpool/go-etcdpool/etcdpool
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/remoteerr
            - github.com/goetcdpool/go-etcdpool/internal/errtree
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/internal/printable
        etcdadmin:
          list-mode: lax
          files: ["${config-path}/etcdadmin/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/etcdpool
            - github.com/goetcdpool/go-etcdpool/remoteerr
            - github.com/goetcdpool/go-etcdpool/internal/hint
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/printable
        etcdpool:
          list-mode: lax
          files: ["${config-path}/etcdpool/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/stream
            - github.com/goetcdpool/go-etcdpool/internal/apicache
            - github.com/goetcdpool/go-etcdpool/internal/pods
            - github.com/goetcdpool/go-etcdpool/internal/apiclient
            - github.com/goetcdpool/go-etcdpool/internal/etcdclient
            - github.com/goetcdpool/go-etcdpool/internal/cluster
            - github.com/goetcdpool/go-etcdpool/internal/admission
            - github.com/goetcdpool/go-etcdpool/internal/etcdconn
            - github.com/goetcdpool/go-etcdpool/internal/events
            - github.com/goetcdpool/go-etcdpool/internal/mapper
            - github.com/goetcdpool/go-etcdpool/internal/metrics
            - github.com/goetcdpool/go-etcdpool/internal/state
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/breaker
            - github.com/goetcdpool/go-etcdpool/remoteerr
        followers:
          list-mode: lax
          files: ["${config-path}/internal/apicache/*.go", "${config-path}/internal/pods/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/apiclient
            - github.com/goetcdpool/go-etcdpool/internal/cluster
            - github.com/goetcdpool/go-etcdpool/internal/follow
            - github.com/goetcdpool/go-etcdpool/internal/mapper
            - github.com/goetcdpool/go-etcdpool/internal/state
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/remoteerr
        clients:
          list-mode: lax
          files: ["${config-path}/internal/apiclient/*.go", "${config-path}/internal/etcdclient/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/stream
            - github.com/goetcdpool/go-etcdpool/internal/cluster
            - github.com/goetcdpool/go-etcdpool/internal/apiconn
            - github.com/goetcdpool/go-etcdpool/internal/etcdconn
            - github.com/goetcdpool/go-etcdpool/internal/follow
            - github.com/goetcdpool/go-etcdpool/internal/mapper
            - github.com/goetcdpool/go-etcdpool/internal/state
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/kubehttp
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/internal/hint
            - github.com/goetcdpool/go-etcdpool/remoteerr
            - github.com/goetcdpool/go-etcdpool/internal/printable
        cluster:
          list-mode: lax
          files: ["${config-path}/internal/cluster/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/stream
            - github.com/goetcdpool/go-etcdpool/internal/apiconn
            - github.com/goetcdpool/go-etcdpool/internal/etcdconn
            - github.com/goetcdpool/go-etcdpool/internal/execplugin
            - github.com/goetcdpool/go-etcdpool/internal/admission
            - github.com/goetcdpool/go-etcdpool/internal/events
            - github.com/goetcdpool/go-etcdpool/internal/mapper
            - github.com/goetcdpool/go-etcdpool/internal/metrics
            - github.com/goetcdpool/go-etcdpool/internal/state
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/breaker
            - github.com/goetcdpool/go-etcdpool/remoteerr
        connections:
          list-mode: lax
          files: ["${config-path}/internal/apiconn/*.go", "${config-path}/internal/etcdconn/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/stream
            - github.com/goetcdpool/go-etcdpool/internal/execplugin
            - github.com/goetcdpool/go-etcdpool/internal/printable
            - github.com/goetcdpool/go-etcdpool/internal/state
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/kubehttp
            - github.com/goetcdpool/go-etcdpool/internal/hint
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/remoteerr
        services:
          list-mode: lax
          files:
            - "${config-path}/internal/admission/*.go"
            - "${config-path}/internal/events/*.go"
            - "${config-path}/internal/mapper/*.go"
            - "${config-path}/internal/metrics/*.go"
            - "!$test"
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/state
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/remoteerr
        # The machines are pure. This list keeps locks, chance and I/O out of them,
        # and forbidigo does the same for the impure parts of these packages.
        state:
          list-mode: strict
          files: ["${config-path}/internal/state/*.go", "${config-path}/internal/follow/*.go", "${config-path}/internal/rules/*.go", "!$test"]
          allow:
            - cmp$
            - context$
            - errors$
            - fmt$
            - maps$
            - slices$
            - strconv$
            - strings$
            - time$
            - golang.org/x/net/http2$
            - k8s.io/apimachinery/pkg/api/errors$
            - k8s.io/apimachinery/pkg/types$
            - github.com/goetcdpool/go-etcdpool/internal/rules
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/remoteerr
        leaves:
          list-mode: lax
          files:
            - "${config-path}/portforward/*.go"
            - "${config-path}/kubeconfig/*.go"
            - "${config-path}/breaker/*.go"
            - "${config-path}/internal/execplugin/*.go"
            - "${config-path}/internal/stream/*.go"
            - "${config-path}/internal/kubehttp/*.go"
            - "!$test"
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/execplugin
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/internal/stream
            - github.com/goetcdpool/go-etcdpool/remoteerr
            - github.com/goetcdpool/go-etcdpool/internal/kubehttp
            - github.com/goetcdpool/go-etcdpool/internal/printable
        remoteerr:
          list-mode: lax
          files: ["${config-path}/remoteerr/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/errtree
            - github.com/goetcdpool/go-etcdpool/internal/printable
        bottom:
          list-mode: lax
          files:
            - "${config-path}/internal/errtree/*.go"
            - "${config-path}/internal/hint/*.go"
            - "${config-path}/internal/printable/*.go"
            - "${config-path}/internal/task/*.go"
            - "${config-path}/internal/testutil/*.go"
            - "!$test"
          deny: *module
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: ^time\.(Now|Since|Until|Sleep|After|AfterFunc|Tick|NewTimer|NewTicker|LoadLocation)$
          msg: the machine is told the time
        - pattern: ^context\.(Context|Background|TODO|AfterFunc|With.*)$
          msg: the machine cancels a job with an action
        - pattern: ^(fmt\.F?(Print|print|Scan|scan).*|print|println|kubeconfig\.(Loader|Secrets|Source.*))$
          msg: the machine does no I/O
    gosec:
      excludes:
        - G104 # errcheck does this.
        - G115 # Flags every integer conversion, bounded or not.
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # forbidigo guards the machines alone.
      - path-except: (^|/)internal/(state|follow|rules)/
        linters: [forbidigo]
      - path: _test\.go$
        linters: [forbidigo]
      # Tests and the rig run programs, write throwaway keys and dial loopback.
      - path: (_test\.go$|(^|/)internal/(testutil|etcdproc)/)
        linters: [bodyclose, gosec, noctx, unparam]
      - path: (_test\.go$|(^|/)internal/(testutil|etcdproc)/)
        linters: [errcheck]
        text: (Close|Fprint[fl]?n?)` is not checked
      # A helper takes its testing.TB first.
      - path: (_test\.go$|(^|/)internal/(testutil|etcdproc)/)
        linters: [revive]
        text: ^(context-as-argument|unused-parameter)
      # Examples show log.Fatal beside defer, as the standard library's do.
      - path: example.*_test\.go$
        linters: [gocritic]
        text: ^exitAfterDefer

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/goetcdpool/go-etcdpool

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
