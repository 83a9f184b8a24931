// Package realworld tests the pool through real nginx, traefik, squid and konnectivity, on
// several releases of kube-apiserver. "make test-real" gets the programs and runs it.
package realworld
