// Package e2e has Cluster API's own three programs take a real kubeadm cluster through its whole life.
// "make e2e-cluster-api" builds them and runs the test inside a network of its own:
//
//	management API server ← programs → relay (50 ms) → HAProxy → nodes
//	        ↑                                             ↑        ↑
//	        └── provider, which makes the nodes        writer    checks
//
// The test judges by what the nodes really hold. Only the programs cross the relay.
package e2e
