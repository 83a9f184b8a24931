// Package cachebench has the benchmarks of make bench-cache: what an informer costs a real
// API server, and how soon it can be read after a cut.
package cachebench
