version: "2"

run:
  tests: true
  build-tags: [oldetcd]
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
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
    # Imports point down the table in docs/architecture.md. Each rule names all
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
            - github.com/goetcdpool/go-etcdpool/internal/errtree
            - github.com/goetcdpool/go-etcdpool/etcdadmin
            - github.com/goetcdpool/go-etcdpool/etcdpool
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/remoteerr
            - github.com/goetcdpool/go-etcdpool/internal/task
        etcdadmin:
          list-mode: lax
          files: ["${config-path}/etcdadmin/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/vote
            - github.com/goetcdpool/go-etcdpool/etcdpool
            - github.com/goetcdpool/go-etcdpool/remoteerr
        etcdpool:
          list-mode: lax
          files: ["${config-path}/etcdpool/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/apicache
            - github.com/goetcdpool/go-etcdpool/internal/apiconn
            - github.com/goetcdpool/go-etcdpool/internal/etcdconn
            - github.com/goetcdpool/go-etcdpool/internal/keeper
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/breaker
            - github.com/goetcdpool/go-etcdpool/remoteerr
        apicache:
          list-mode: lax
          files: ["${config-path}/internal/apicache/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/apiconn
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/remoteerr
        apiconn:
          list-mode: lax
          files: ["${config-path}/internal/apiconn/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/kubehttp
            - github.com/goetcdpool/go-etcdpool/internal/keeper
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/portforward
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/remoteerr
        etcdconn:
          list-mode: lax
          files: ["${config-path}/internal/etcdconn/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/keeper
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/portforward
            - github.com/goetcdpool/go-etcdpool/kubeconfig
            - github.com/goetcdpool/go-etcdpool/remoteerr
        keeper:
          list-mode: lax
          files: ["${config-path}/internal/keeper/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/task
            - github.com/goetcdpool/go-etcdpool/breaker
            - github.com/goetcdpool/go-etcdpool/remoteerr
        leaves:
          list-mode: lax
          files: ["${config-path}/portforward/*.go", "${config-path}/kubeconfig/*.go", "${config-path}/breaker/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/kubehttp
            - github.com/goetcdpool/go-etcdpool/internal/printable
            - github.com/goetcdpool/go-etcdpool/remoteerr
        bottom:
          list-mode: lax
          files: ["${config-path}/remoteerr/*.go", "${config-path}/internal/task/*.go", "${config-path}/internal/testutil/*.go", "!$test"]
          deny: *module
          allow:
            - github.com/goetcdpool/go-etcdpool/internal/errtree
    gosec:
      excludes:
        - G104 # errcheck does this.
        - G115 # Flags every integer conversion, bounded or not.
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # Tests and the rig run programs, write throwaway keys and dial loopback.
      - path: (_test\.go$|(^|/)internal/testutil/)
        linters: [bodyclose, gosec, noctx, unparam]
      - path: (_test\.go$|(^|/)internal/testutil/)
        linters: [errcheck]
        text: (Close|Fprint[fl]?n?)` is not checked
      # A helper takes its testing.TB first.
      - path: (_test\.go$|(^|/)internal/testutil/)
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
