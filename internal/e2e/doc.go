// Package e2e tests the pool, through its public API and with default options,
// on a real kubeadm control plane. "make e2e" starts one and runs the tests
// inside its network.
package e2e
