version: "2"

run:
  tests: true
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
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
